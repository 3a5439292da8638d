"""OpenAI requests and replies, and the messages between workers. Loads no torch."""
