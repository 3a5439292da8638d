"""The paged KV cache: its blocks, its storage and its transport."""
