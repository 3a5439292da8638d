"""The back end for NVIDIA GPUs, in Triton. docs/gpu.md describes it."""
