"""What each layer keeps between steps, and the blocks that hold it. No tensors, no I/O."""
