"""The operations as Triton kernels. Importing any module here needs Triton."""
