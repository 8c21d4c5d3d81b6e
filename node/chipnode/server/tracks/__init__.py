"""Publication of tracks and confirmed tracks, in a node and in `chipnode fuse`."""
