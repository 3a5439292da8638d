"""The back end that runs the C++ kernels of csrc/."""
