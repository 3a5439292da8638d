"""The back end in plain PyTorch: the kernels' reference, and the fallback without them."""
