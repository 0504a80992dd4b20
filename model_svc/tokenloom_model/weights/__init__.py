"""Tensors in the forms that they are stored in: one module for each format."""
