"""Describes what a Baton offers as named lists of lines, which can be stored and compared."""

import argparse
import http.client
import json
import os
import socket
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from baton.cli.main import build_parser
from tests.released import inputs
from tests.released.inputs import MESSAGES, NAMED_TOOL, PROMPT, TOOL
from tests.support.servers import CHAT, COMPLETIONS, run_baton

DATA = Path(__file__).with_name("data")
KEY = "secret"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "assistant: {% if thinking %}<think>{% endif %}"
)
# Clients branch on the values of these keys, so the value is recorded in place of its type.
CONSTANTS = {"object", "type", "role", "finish_reason", "status", "code", "format_version"}


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def missing(released, today):
    """Returns the lines of the release that today's description lacks."""
    return [
        f"{section}: {line}"
        for section, lines in released.items()
        for line in lines
        if line not in today.get(section, ())
    ]


def shape(value, path=""):
    """Yields a line such as `.choices[].index: int` for each leaf of a JSON value."""
    if isinstance(value, dict):
        keyed_by_token = path.endswith((".logprobs.top_logprobs[]", ".prompt_logprobs[]"))
        for key, item in value.items():
            yield from shape(item, f"{path}.{'*' if keyed_by_token else key}")
    elif isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif value is None:
        yield f"{path}: null"
    elif path.rpartition(".")[2] in CONSTANTS:
        yield f"{path} = {value}"
    else:
        yield f"{path}: {type(value).__name__}"


def keys_of(*values):
    return sorted({line for value in values for line in shape(value)})


def flags(parser=None, command="baton"):
    """Lists each command's arguments: a line for each spelling, and one for each of its choices."""
    found = {command: []}
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags(subparser, f"{command} {name}")
            continue
        values = {0: "", None: " VALUE", "?": " [VALUE]", "+": " VALUE...", "*": " [VALUE...]"}
        for spelling in action.option_strings or ["positional"]:
            found[command].append(spelling + values[action.nargs])
            found[command] += [f"{spelling} VALUE"] * (action.nargs == "+")  # One will do too.
            found[command] += [f"{spelling}={choice}" for choice in action.choices or ()]
    return {name: sorted(lines) for name, lines in found.items()}


class Deployment:
    """One `baton up`, whose router and workers are called by role."""

    def __init__(self, servers, model):
        server = servers.start(
            *("up", model, "--served-model-name", inputs.MODEL, "--max-model-len", 1024),
            *("--chat-template", TEMPLATE, "--reasoning-parser", "qwen3"),
            *("--override-generation-config", json.dumps(inputs.GENERATION_CONFIG)),
            env=os.environ | {"VLLM_API_KEY": KEY},
        )
        self.ports = {"router": server.port}
        for worker in json.loads(self.call("router", "GET /workers")[1]):
            self.ports[worker["role"]] = int(worker["url"].rpartition(":")[2])

    def call(self, role, route, body=None, key=KEY):
        """Returns the reply's status, text and headers."""
        connection = http.client.HTTPConnection("127.0.0.1", self.ports[role], timeout=300)
        try:
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            connection.request(*route.split(), None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode(), reply.headers
        finally:
            connection.close()

    def describe(self, role, route, body=None, key=KEY):
        status, text, headers = self.call(role, route, body, key)
        lines = [f"HTTP {status}"]
        lines += ["X-Request-Id"] if "X-Request-Id" in headers else []
        if not text:
            return lines
        lines.append(kind := headers.get_content_type())
        if kind == "text/event-stream":
            *events, last = (event.removeprefix("data: ") for event in text.split("\n\n")[:-1])
            return [*lines, *keys_of(*map(json.loads, events)), f"ends with {last}"]
        return lines + (keys_of(json.loads(text)) if kind == "application/json" else [])


def _generations(deployment):
    details = {"max_tokens": 4, "ignore_eos": True, "prompt_logprobs": 1, "return_token_ids": True}
    # The random model writes as much white space as a call may have.
    calls = MESSAGES | {"tools": [TOOL], "parallel_tool_calls": False, "max_tokens": 600}
    # The random model must open <tool_call> and not <think>, which it would never close.
    tokenized = json.loads(deployment.call("router", "POST /tokenize", {"prompt": "tool"})[1])
    calls["logit_bias"] = dict.fromkeys(map(str, tokenized["tokens"]), 100)
    cases = {
        "completion": (COMPLETIONS, PROMPT),
        "completion with logprobs": (COMPLETIONS, PROMPT | details | {"logprobs": 1}),
        "completion with echo": (COMPLETIONS, PROMPT | {"echo": True, "logprobs": 1}),
        "chat": (CHAT, MESSAGES),
        "chat with logprobs": (CHAT, MESSAGES | details | {"logprobs": True, "top_logprobs": 1}),
        "chat with reasoning": (CHAT, MESSAGES | {"chat_template_kwargs": {"thinking": True}}),
        "chat with a required call": (CHAT, calls | {"tool_choice": "required"}),
        "chat with a named call": (CHAT, calls | {"tool_choice": NAMED_TOOL}),
    }
    for name, (path, body) in cases.items():
        yield name, f"POST {path}", body
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        yield f"{name}, streamed", f"POST {path}", body | streamed


def replies(deployment, role):
    """Describes the replies that the router and a worker have in common."""
    cases = [
        *_generations(deployment),
        ("tokenize a prompt", "POST /tokenize", PROMPT),
        ("tokenize messages", "POST /tokenize", MESSAGES),
        ("detokenize", "POST /detokenize", {"tokens": [5]}),
        *((name, f"GET /{name}", None) for name in ("v1/models", "health", "metrics", "version")),
        ("a bad field", f"POST {COMPLETIONS}", PROMPT | {"n": 0}),
        ("an unknown model", f"POST {COMPLETIONS}", PROMPT | {"model": "other"}),
        ("an unknown route", "GET /nowhere", None),
    ]
    found = {name: deployment.describe(role, route, body) for name, route, body in cases}
    return found | {"a wrong key": deployment.describe(role, "GET /v1/models", key="wrong")}


def router_replies(deployment):
    found = {
        route: deployment.describe("router", route)
        for route in ("GET /", "GET /healthcheck", "GET /workers")
    }
    with socket.socket() as silent:  # It holds a port for a worker that never answers.
        silent.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{silent.getsockname()[1]}"
        for route, body in (
            ("POST /workers", {"url": f"http://{name}", "role": "decode"}),
            ("PATCH /workers/{id}", {"role": "decode", "draining": True}),
            ("DELETE /workers/{id}", None),
        ):
            found[route] = deployment.describe("router", route.format(id=name), body)
    return found


def handoff_replies(deployment):
    """Drives the workers as an outside proxy does."""
    found = {}
    for path, body in ((COMPLETIONS, PROMPT), (CHAT, MESSAGES)):
        asked = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        reply = json.loads(deployment.call("prefill", f"POST {path}", asked)[1])
        ticket = reply["kv_transfer_params"]
        found[f"{path} on prefill"] = keys_of(reply)
        found[f"{path} on decode"] = deployment.describe(
            "decode", f"POST {path}", body | {"kv_transfer_params": ticket}
        )
        release = f"DELETE /leases/{ticket['lease']}"
        found["DELETE /leases/{lease}"] = deployment.describe("prefill", release)
    return found


def metrics(deployment):
    """Lists each metric's type, and each of its labels on a line of its own."""
    found = {}
    for role in ("router", "decode"):
        lines = set()
        for family in text_string_to_metric_families(deployment.call(role, "GET /metrics")[1]):
            for sample in family.samples:
                lines.add(f"{sample.name} is a {family.type}")
                lines |= {f"{family.name} has the label {label}" for label in sample.labels}
        found[role] = sorted(lines)
    return found


def bench_result(deployment, folder):
    done = run_baton(
        *("bench", "serve", "--port", deployment.ports["router"], "--num-prompts", 2),
        *("--random-input-len", 8, "--random-output-len", 4, "--max-concurrency", 2),
        *("--request-rate", 100, "--goodput", "e2el:600000", "--metric-percentiles", "50,99.9"),
        *("--save-result", "--result-dir", folder),
        env=os.environ | {"OPENAI_API_KEY": KEY},
    )
    assert done.returncode == 0, done.stderr
    (file,) = folder.glob("bench-*.json")
    return json.loads(file.read_text())
