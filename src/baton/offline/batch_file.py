"""Reads OpenAI's batch input files, and writes the lines of its output files."""

import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from baton.shared.dialects.dialect import Dialect, Json
from baton.shared.dialects.registry import DIALECTS
from baton.shared.errors import SetupError
from baton.shared.protocol.body import MAX_BODY_BYTES, Body, checked_body, convert
from baton.shared.protocol.errors import ApiError


class _Request(msgspec.Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: str = "POST"


@dataclass
class Line:
    """One request of the input file."""

    number: int
    text: str
    custom_id: str | int | None = None  # `parse` fills in this and `url`, as far as it gets.
    url: str = ""

    def parse(self) -> tuple[Dialect, Body]:
        if len(self.text) > MAX_BODY_BYTES:
            raise ApiError(f"The line is longer than {MAX_BODY_BYTES:,} characters.", status=413)
        try:
            fields = json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The line is not valid JSON: {getattr(error, 'msg', error)}.") from None
        if not isinstance(fields, dict):
            raise ApiError("The line must be a JSON object.")
        if isinstance(name := fields.get("custom_id"), str | int):
            self.custom_id = checked_body({"custom_id": name})["custom_id"]
        body = fields.get("body")
        body = checked_body(body) if isinstance(body, dict) else body
        request = convert(checked_body(fields | {"body": None}) | {"body": body}, _Request)
        self.url = request.url
        if request.method != "POST":
            raise ApiError("method must be POST.", "method")
        if request.url not in DIALECTS:
            raise ApiError(f"url must be one of {', '.join(DIALECTS)}.", "url", status=404)
        return DIALECTS[request.url], request.body

    def result(self, outcome: Json | ApiError) -> bytes:
        """The line of the output file. A failure is both in `error` and in the response's body."""
        status, body, error = 200, outcome, None
        if isinstance(outcome, ApiError):
            status, body = outcome.status, outcome.body(self.url)
            error = body["error"] | {"line": self.number}
        name = secrets.token_hex(16)
        response = {"status_code": status, "request_id": name, "body": body}
        line = {"id": f"batch_req_{name}", "custom_id": self.custom_id}
        return msgspec.json.encode(line | {"response": response, "error": error}) + b"\n"


def read_lines(path: Path) -> list[Line]:
    """Returns the lines that are not blank. Bytes that are not text become lone surrogates, so that
    only their own line is refused."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not valid {error.encoding}. Save it as UTF-8.") from None
    texts = (each.lstrip("\ufeff").strip() for each in re.split("\r\n|\r|\n", text))
    lines = [Line(number, each) for number, each in enumerate(texts, 1) if each]
    if not lines:
        raise SetupError(f"{path} holds no requests.")
    if lines[0].text in ("{", "[") or (len(lines) == 1 and lines[0].text.startswith("[")):
        raise SetupError(f"{path} is not JSONL. Put each request on one line of its own.")
    return lines
