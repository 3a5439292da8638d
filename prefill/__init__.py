"""The prefill role: computes a prompt and lends its KV cache under a lease."""
