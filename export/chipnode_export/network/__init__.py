"""Convolutional layers in JAX, their optimizer and their ONNX export, for both the detector and the level."""
