"""Image classification: one class an image, trained by cross-entropy."""
