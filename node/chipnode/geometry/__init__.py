"""Boxes, polygons and zones; georeferences and camera poses."""
