"""The engine arguments, under vLLM's names. The command line and `LLM` both take them."""
