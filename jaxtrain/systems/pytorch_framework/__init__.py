"""PyTorch-Project-Framework, the experiment runner: its LeNet, its WGAN-GP and its files.

Its folds, bags and boosting serve every task, and are in `jaxtrain.ensembles`.
"""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="models:ARCHITECTURES",
    tasks={"wgan_gp": "wgan:WGANGP"},
    config_reader="option_files:read",
)
