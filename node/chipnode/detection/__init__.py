"""Object detection in frames and scenes: one module for each kind of detector, and what they share."""
