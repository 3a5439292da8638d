"""A worker's HTTP routes, on top of the generation core."""
