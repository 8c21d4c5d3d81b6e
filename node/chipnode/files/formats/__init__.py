"""One decoder for each image file format."""
