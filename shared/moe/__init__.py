"""Expert parallelism: where experts are placed, how tokens reach them, and how they are moved.

The MoE layer's arithmetic is in layers/moe.py.
"""
