"""The CPU back end. Its kernels are the C++ in kernels/csrc, which `_native` binds."""
