"""Measurements of Baton. docs/performance.md and docs/measurements.md have the commands."""
