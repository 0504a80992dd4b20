"""One module for each family of models, made of the parts in `layers`."""
