"""`make gpu-check`: the CUDA back end on random-weight models. docs/gpu.md describes it."""
