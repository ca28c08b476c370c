"""Models by name: those of the systems, a user's own, and pretrained ones from the hub."""
