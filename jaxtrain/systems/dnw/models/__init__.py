"""The graph layer, and the networks that are built from it."""
