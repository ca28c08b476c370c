"""Fine-tuning: a pretrained classifier learns the classes of your own images.

    python -m jaxtrain.main --config=configs/finetune.py --config.data.source=FOLDER

FOLDER has a sub-folder of images for each class, or any other layout that jaxtrain reads. The model
is timm's ResNet-18, which also trains on a CPU. `--config.init_from=hf://timm/NAME` takes any other
model, with its own preprocessing. docs/guides/finetune.md has the steps and the measured results.
"""

from ml_collections import ConfigDict

import jaxtrain


def get_config() -> ConfigDict:
    config = jaxtrain.default_config("classification")
    config.init_from = "hf://timm/resnet18.a1_in1k"
    config.finetune.update(new_head=True, resample_positions=True, adapt_channels=True)
    config.data.update(source="", scale=(0.35, 1.0), hflip=0.5)
    config.optimizer.update(lr=1e-3, beta2=0.999, warmup_fraction=0.1, min_lr_fraction=0.01)
    config.update(epochs=15, batch_size=32, label_smoothing=0.1, best_metric="accuracy")
    config.update(figures=("image_grid",))
    return config
