"""The HTTP APIs for generation, a module each. Loads no torch."""
