"""The back end in plain PyTorch: the reference for the native kernels, and what runs on CUDA."""
