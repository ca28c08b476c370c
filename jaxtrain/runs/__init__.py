"""Stored runs: opening one, making one from a PyTorch checkpoint, and writing one as such."""
