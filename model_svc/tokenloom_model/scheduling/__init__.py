"""Which tokens run in each step, and which cache blocks hold them. No tensors, no I/O."""
