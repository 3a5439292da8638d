"""Prints that a server is ready, with an example request."""

import json
import shlex


def announce(url: str, model: str, needs_key: bool, has_page: bool = False) -> None:
    question = {"role": "user", "content": "Why is the sky blue?"}
    body = json.dumps({"model": model, "messages": [question], "max_tokens": 64})
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if needs_key else ""
    page = "\nOpen that address in a browser for the live page.\n" if has_page else ""
    print(
        f"\nBaton is ready at {url}\n\n  curl {url}/v1/chat/completions{key} "
        f"-H 'Content-Type: application/json' -d {shlex.quote(body)}\n{page}",
        flush=True,
    )
