"""The plain torch back end: the reference for the kernels, and what runs on CUDA."""
