"""The prefill role: it computes a prompt and lends its KV cache under a lease."""
