"""The load generator. It works against any OpenAI server, and does not import torch."""
