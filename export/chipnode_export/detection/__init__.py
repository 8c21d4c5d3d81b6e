"""Training a detector on boxes, importing one, and scoring detections."""
