"""Reads GGUF, the format of llama.cpp, and presents such a model as transformers' layout would."""
