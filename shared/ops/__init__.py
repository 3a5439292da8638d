"""The operations that models are written in, and the native, Triton and torch back ends."""
