"""Building blocks that several models share, and what Flax does differently from PyTorch."""
