"""Array types and pixel operations that file readers and algorithms share."""
