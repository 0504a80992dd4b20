"""Model architectures, each written once over the operations in `kernels.ops`."""
