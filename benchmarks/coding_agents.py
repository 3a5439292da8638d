"""Runs two turns each of Codex CLI and opencode against the default model, and reports how much of
the first turn's prompt the second finds cached.

Each agent has a home folder of its own. They and the server run in a network namespace that has
only loopback, so nothing can leave the machine. That needs Linux, `unshare` and `ip`.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from baton.cli.up import DEFAULT_MODEL
from baton.router.options import RouterOptions
from baton.shared.models.hub import locate
from tests.support.proxy import wire_to
from tests.support.servers import Client, Servers

QUESTIONS = "What is the capital of France? Use no tool.", "And that of Italy?"
UP = "up", "-q", "w8a8", "--kv-cache-dtype", "int8", "--override-generation-config.temperature=0"
TARGET, TURN_SECONDS = 0.95, 1200
USAGE = re.compile(rb'"usage":\{"(?:prompt|input)_tokens":(\d+),.*?"cached_tokens":(\d+)')
CODEX_CONFIG = """
model = "{model}"
model_provider = "baton"
model_context_window = {context}
sandbox_mode = "read-only"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.baton]
name = "Baton"
base_url = "{url}/v1"
"""

Commands = tuple[list[str], list[str]]  # for the first turn and for the second


class Turn(NamedTuple):
    requests: list[tuple[int, int]]  # the prompt tokens of each, and how many were cached
    seconds: float
    answer: str


def set_up_codex(home: Path, url: str, context: int) -> Commands:
    (home / ".codex").mkdir()
    config = CODEX_CONFIG.format(model=DEFAULT_MODEL, context=context, url=url)
    (home / ".codex/config.toml").write_text(config)
    run = ["codex", "exec", "--skip-git-repo-check"]
    return run, [*run, "resume", "--last"]


def set_up_opencode(home: Path, url: str, context: int) -> Commands:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
    provider |= {"models": {DEFAULT_MODEL: {"limit": {"context": context, "output": 4096}}}}
    config = {"model": f"baton/{DEFAULT_MODEL}", "provider": {"baton": provider}}
    config |= {"autoupdate": False, "share": "disabled", "permission": "ask"}
    config |= {"experimental": {"continue_loop_on_deny": True}}  # Nobody is there to say yes.
    (folder := home / ".config/opencode").mkdir(parents=True)
    (folder / "opencode.json").write_text(json.dumps(config))
    return ["opencode", "run", "--title", "Capitals"], ["opencode", "run", "--continue"]


AGENTS = {"codex": set_up_codex, "opencode": set_up_opencode}


async def run(command: list[str], home: Path, programs: Path) -> str:
    """Returns what the agent prints. It gets none of this process's variables but PATH."""
    variables = {"HOME": str(home), "PATH": f"{programs}:{os.environ['PATH']}"}
    for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"):
        variables[f"OPENCODE_DISABLE_{name}"] = "1"
    (project := home / "project").mkdir(exist_ok=True)
    done = await asyncio.to_thread(
        subprocess.run,
        command,
        cwd=project,
        env=variables,
        input="",
        capture_output=True,
        text=True,
        timeout=TURN_SECONDS,
    )
    if done.returncode or not done.stdout.strip():
        raise SystemExit(f"{command[0]} gave no answer:\n{done.stderr}")
    return done.stdout


async def converse(fleet: Client, agent: str, programs: Path, home: Path) -> list[Turn]:
    """The agent talks to the fleet through a relay, which notes the usage in the replies."""
    replies = bytearray()

    def new_listener() -> Callable[[bytes], Awaitable[bytes]]:
        async def listen(data: bytes) -> bytes:
            replies.extend(data)
            return data

        return listen

    context, turns = (await fleet.ok("/v1/models"))["data"][0]["max_model_len"], []
    async with wire_to(fleet.port, new_listener) as relay:
        commands = AGENTS[agent](home, relay.url, context)
        for command, question in zip(commands, QUESTIONS, strict=True):
            replies.clear()
            start = time.monotonic()
            answer = await run([*command, question], home, programs)
            requests = [(int(total), int(cached)) for total, cached in USAGE.findall(replies)]
            turns.append(Turn(requests, time.monotonic() - start, answer))
    return turns


async def report(fleet: Client, agents: list[str], programs: Path, folder: Path) -> bool:
    """Returns whether every agent has met the target."""
    print("| Agent | First prompt, tokens | Cached in turn 2 | Turn 1, s | Turn 2, s |")
    print("| --- " * 5 + "|")
    shares = []
    for agent in agents:
        (home := folder / agent).mkdir()
        first, second = await converse(fleet, agent, programs, home)
        prompt, cached = first.requests[-1][0], second.requests[0][1]
        shares.append(min(cached, prompt) / prompt)
        times = f"{first.seconds:.0f} | {second.seconds:.0f}"
        print(f"| {agent} | {prompt:,} | {shares[-1]:.1%} | {times} |", flush=True)
        print(f"{agent}: {first}\n{agent}: {second}", file=sys.stderr)
    return min(shares) >= TARGET


def start_again_without_a_network() -> None:
    locate(DEFAULT_MODEL)  # This downloads it while that is still possible.
    command = [sys.executable, "-m", "benchmarks.coding_agents", "--isolated", *sys.argv[1:]]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    os.execvpe("unshare", ["unshare", "--map-root-user", "--net", *command], variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds codex and opencode")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        start_again_without_a_network()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as name, Servers(folder := Path(name)) as servers:
        fleet = servers.start(*UP, "--split-threshold", RouterOptions.split_threshold)
        if not asyncio.run(report(fleet, arguments.agents, arguments.programs.resolve(), folder)):
            raise SystemExit(f"An agent has less than {TARGET:.0%} of its prompt cached.")


if __name__ == "__main__":
    main()
