"""The level kind `likeness`: kernel ridge regression on HOG, learned filter and contour features."""
