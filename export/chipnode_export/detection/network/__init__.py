"""Training of the convolutional detector with JAX, and its export to ONNX."""
