"""How a row turns what the model says into its answer. No tensors, no I/O."""
