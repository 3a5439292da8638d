"""The load generator. It works against any OpenAI server, and loads no torch."""
