"""A client of the OpenAI API, for the benches and the chat. It does not import torch."""

import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp

from baton.shared.errors import SetupError
from baton.shared.http.keys import clean_key

_SILENCE_SECONDS = 6 * 3600  # An overloaded server may queue a request for very long.
# The exceptions that a call raises if the server is down, refuses it, or speaks another API.
FAILURES = aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError


def new_session(
    key: str | None, headers: Mapping[str, str] | None = None, verify: bool = True
) -> aiohttp.ClientSession:
    key = clean_key(key or "", "The API key")
    given = {name.title(): value for name, value in (headers or {}).items()}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=verify),
        timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=_SILENCE_SECONDS),
        headers=({"Authorization": f"Bearer {key}"} if key else {}) | given,
    )


async def first_model(session: aiohttp.ClientSession, base: str) -> dict[str, Any]:
    try:
        timeout = aiohttp.ClientTimeout(total=600)  # A worker answers once it has loaded.
        async with session.get(f"{base}/v1/models", timeout=timeout) as reply:
            if reply.status == 401:
                raise SetupError(f"{base} needs its API key. Put it in $OPENAI_API_KEY.")
            reply.raise_for_status()
            return dict((await reply.json())["data"][0])
    except FAILURES as error:
        raise SetupError(f"No OpenAI server answers at {base}: {error}") from None


async def stream(
    session: aiohttp.ClientSession,
    url: str,
    body: Mapping[str, Any],
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[dict[str, Any]]:
    """Yields the chunks of a streamed answer. Raises one of `FAILURES` if the answer is cut off."""
    finished = False
    async with session.post(url, json={**body, "stream": True}, headers=headers) as reply:
        if reply.status != 200:
            raise ValueError(f"HTTP {reply.status}: {_message(await reply.text())}")
        async for line in reply.content:
            name, _, data = line.strip().partition(b":")
            if name != b"data" or data.strip() == b"[DONE]":
                continue
            if "error" in (chunk := json.loads(data)):
                raise ValueError(f"The stream ended with an error: {_message(data.decode())}")
            finished |= any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
            yield chunk
    if not finished:
        raise ValueError("The stream ended before the answer did.")


def _message(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])[:500]
    except FAILURES:
        return body[:500]
