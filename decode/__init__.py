"""The decode role: takes over a prompt's KV cache and generates from it."""
