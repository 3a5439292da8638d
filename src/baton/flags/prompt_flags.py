"""A worker's flags for how requests become prompts, and tokens become answers."""

import argparse

from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.options import PromptOptions
from baton.shared.text.reasoning import REASONING_PARSERS
from baton.shared.text.tool_formats import TOOL_PARSERS


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts and answers").add_argument
    add("--chat-template", help="a file or a Jinja template, in place of the model's")
    add("--tokenizer-mode", choices=["auto", "deepseek_v32", "deepseek_v4"], default="auto")
    add(
        "--tool-call-parser",
        choices=TOOL_PARSERS,
        help="the format of calls (default: the model's)",
    )
    add(
        "--reasoning-parser",
        choices=REASONING_PARSERS,
        help="put the reasoning into a field of its own (default: by the model's family)",
    )
    add(
        "--generation-config",
        default="auto",
        metavar="auto|vllm|FOLDER",
        help="whose sampling defaults: the model's, OpenAI's, or a folder's (default: auto)",
    )
    add("--override-generation-config", action=parsing.JsonFlag, help="JSON that changes them")
    add(
        "--scheduling-policy",
        choices=["fcfs", "priority"],
        default="fcfs",
        help="priority lets a request have a priority below 0, and so go first (default: fcfs)",
    )
    add("--seed", type=int, help="makes requests without a seed repeatable from launch to launch")


def prompt_options(given: argparse.Namespace) -> PromptOptions:
    if given.chat_template and given.tokenizer_mode != "auto":
        raise SetupError("--chat-template and --tokenizer-mode both set the chat format. Drop one.")
    return PromptOptions(
        chat_template=given.chat_template,
        seed=given.seed,
        tokenizer_mode=given.tokenizer_mode,
        tool_format=given.tool_call_parser,
        reasoning_parser=given.reasoning_parser,
        scheduling_policy=given.scheduling_policy,
        generation_config=given.generation_config,
        generation_overrides=given.override_generation_config or {},
    )
