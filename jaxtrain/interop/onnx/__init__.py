"""A JAX function of images as an ONNX model: traced at a few sizes, and translated in step."""
