"""The decode role: it takes over a prompt's KV cache and generates from it."""
