"""A worker of several ranks: their layout, how they start, and how they reach each other."""
