from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.config.tasks import create_task

FILE = """
defaults: [_self_]
hydra: {run: {dir: "${now:%H}"}}
general: {name: faces, root: /data, experiment_path: "${general.root}/x", seed: 3, img_size: 48}
train:
  dataset: CELEBA
  max_steps: Null
  batch_size: 100
  optimizer: {lr: 1e-3, clip_grad_norm: 2}
  scheduler: {step_size: 30}
  loss_coefs: {beta: 0.1}
val: {dataset: "${train.dataset}", batch_size: "${train.batch_size}"}
model: {backbone: resnet34, dim_out: 7, kernel: gaussian, pretrained: "${general.root}/a.pt"}
"""


def settings(text, **overrides):
    Path("job.yaml").write_text(text)
    return create_task(jaxtrain.load_config("job.yaml", overrides).to_dict()).settings


def test_every_key_arrives():
    s = settings(FILE)
    assert (s.name, s.seed, s.batch_size, s.eval_batch_size) == ("faces", 3, 100, 100)
    assert (s.kernel, s.dim_out, s.alpha, s.beta) == ("gaussian", 7, 0.99, 0.1)
    assert (s.model.name, s.model.given["img_size"]) == ("subspaces_resnet34", 48)
    assert (s.init_from, s.data.source, s.data.sampler) == (
        "/data/a.pt",
        "/data/celeba",
        "minterms",
    )
    o = s.optimizer
    assert (o.lr, o.momentum, o.clip_grad, o.schedule, o.step_size) == (1e-3, 0.98, 2, "step", 30)
    assert settings(FILE, **{"model.dim_out": "9"}).dim_out == 9
    assert settings(FILE.replace("faces", '"a${general.seed}"'), **{"general.seed": 0}).name == "a0"


@pytest.mark.parametrize("name", ["CelebA", "FashionMNIST", "cifar10"])
def test_a_data_sets_name_has_any_case(name):
    expected = settings(FILE.replace("CELEBA", name.upper()))
    text = FILE.replace("CELEBA", name).replace("${train.dataset}", name.swapcase())
    assert settings(text) == expected


def test_data_of_ones_own_need_no_name():
    assert settings(FILE.replace("CELEBA", '""'), **{"data.source": "/mine"}).data.source == "/mine"


def test_a_header_is_found_after_a_byte_order_mark():
    Path("model").mkdir()
    Path("model/seeded.yaml").write_text("# @package general\nseed: 4", encoding="utf-8-sig")
    assert settings(FILE.replace("[_self_]", "[_self_, model: seeded]")).seed == 4


def test_a_file_is_composed_from_its_defaults():
    Path("base.yaml").write_text(FILE)
    Path("model").mkdir()
    Path("model/small.yaml").write_text("defaults: [wide]\nbackbone: convnet")
    Path("model/wide.yaml").write_text("dim_out: 50\nbackbone: resnet18")
    Path("model/seeded.yaml").write_text("# @package _global_\ngeneral: {seed: 4}")
    own = "\ntrain: {batch_size: 8}"
    s = settings("defaults: [base, model: [small, seeded], optional val: none]" + own)
    assert (s.model.name, s.dim_out, s.seed, s.kernel) == ("subspaces_convnet", 50, 4, "gaussian")
    assert (s.batch_size, s.eval_batch_size, s.optimizer.lr) == (8, 8, 1e-3)
    s = settings("defaults: [_self_, base, override hydra/launcher: basic]" + own)
    assert s.batch_size == 100


@pytest.mark.parametrize("name", ["CIFAR10", "CELEBA", "CXR14"])
def test_a_file_of_defaults_is_the_recipe(name):
    source = {"data.source": "somewhere"}
    recipe = jaxtrain.load_config(f"configs/subspaces.py:{name.lower()}", source)
    ours = create_task(recipe.to_dict()).settings.decisive() | {"model.in_chans": 3}
    text = f"general: {{seed: 13}}\ntrain: {{dataset: {name}}}\nval: {{}}"
    assert settings(text, **source).decisive() == ours


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("resnet34", "dinov2", "Did you mean|Choose from"),
        ("resnet34", "Resnet50", "which the original cannot run"),
        ("CELEBA", "celeb-a", "Did you mean 'CELEBA'"),
        ("CELEBA", '""', "'train.dataset' is empty"),
        ("${train.dataset}", "MNIST", "Make them equal"),
        ("${train.dataset}", "${val.dataset}", "which has no value"),
        ("[_self_]", "[base]", "names 'base.yaml', which does not exist"),
        ("[_self_]", "[job]", "leads back to 'job.yaml'"),
        ("[_self_]", "[override model: big]", "Only 'NAME' and"),
        ("[_self_]", "base", "is not a list"),
        ("lr:", "rate:", "Unknown key 'train.optimizer.rate'"),
    ],
)
def test_a_mistake_is_named(old, new, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        settings(FILE.replace(old, new))
