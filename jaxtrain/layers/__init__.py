"""Building blocks that several models share, and what Flax does differently from PyTorch."""

from jaxtrain.backends.cpu.lowering import install_rewrites

install_rewrites()
