"""Training a bundle from labelled chips and a recipe: cross-validation, fitting and export."""
