"""Puts an engine together from its options, for a worker and for `LLM` alike."""
