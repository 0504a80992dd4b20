"""Models saved as the CPU kernels hold them, to be mapped rather than loaded."""
