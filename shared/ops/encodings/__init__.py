"""The ways of storing a matrix. docs/architecture.md says how to add one."""
