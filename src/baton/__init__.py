"""Baton: an LLM server that splits prefill from decode."""
