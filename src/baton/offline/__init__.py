"""The internals of the front doors without a server: `LLM` and `baton run-batch`."""
