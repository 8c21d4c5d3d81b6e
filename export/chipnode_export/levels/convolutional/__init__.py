"""The level kind `convolutional`: a small network that is trained in JAX."""
