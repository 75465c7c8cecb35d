"""The native back end. Its arithmetic is in kernels/csrc."""
