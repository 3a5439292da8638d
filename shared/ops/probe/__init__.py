"""Runs every operation of a back end on fixed inputs, to see whether it has the right bits."""
