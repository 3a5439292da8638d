"""The code that runs on the GPU. csrc/ is the reference for its bits.

A view is a tuple of a pointer, a row's stride and a part's stride, as `Tensor` is in csrc/kernel.h.
Parameters in capitals are known when a kernel is compiled. An absent operand is None.
"""
