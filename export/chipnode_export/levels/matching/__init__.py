"""The level kinds `pixel-match` and `texture-match`, for radar targets with a stable signature."""
