"""The operations that models are written in, with a native and a PyTorch back end."""
