"""A worker of several ranks: their layout, how they start, and how they communicate.

A rank is one process of a worker. Rank 0 is the leader, and the others are its followers.
"""
