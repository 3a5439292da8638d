"""Measurements of Baton beside its peers. docs/performance.md has the commands."""
