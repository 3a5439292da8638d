"""The back end in plain PyTorch: the reference for the kernels, and what stands in for them."""
