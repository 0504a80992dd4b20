"""Runs plans on a GPU in fixed shapes over fixed buffers, so that each step replays CUDA graphs."""
