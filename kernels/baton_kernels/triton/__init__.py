"""The ops as Triton kernels, for NVIDIA and AMD GPUs."""
