"""A worker's flags for how requests become prompts, and tokens become answers."""

import argparse

from msgspec import Struct

from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.options import PromptOptions
from baton.shared.protocol.limits import MAX_LOGPROBS
from baton.shared.text.reasoning import REASONING_PARSERS
from baton.shared.text.tool_formats import TOOL_PARSERS


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    reasoning_parser: str = ""


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts and answers").add_argument
    add("--chat-template", help="a file or a Jinja template, in place of the model's")
    add(
        "--default-chat-template-kwargs",
        action=parsing.JsonFlag,
        help="JSON with the template's variables, where a request does not set them",
    )
    add(
        "--chat-template-content-format",
        choices=["auto", "string"],
        default="auto",
        help="string joins a message's parts even if the template could take a list",
    )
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
    add("--structured-outputs-config", action=parsing.JsonFlag, help="JSON: reasoning_parser")
    add(
        "--max-logprobs",
        type=parsing.bounded(int, -1),
        default=MAX_LOGPROBS,
        help="the most alternatives that a request may ask for (default and limit: %(default)s)",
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
    add(
        "--enable-return-routed-experts",
        **parsing.SWITCH,
        help="give every completion and chat reply the experts of each token",
    )
    add("--seed", type=int, help="makes requests without a seed repeatable from launch to launch")


def prompt_options(given: argparse.Namespace) -> PromptOptions:
    flag, mode = "--structured-outputs-config", given.tokenizer_mode or "auto"
    structured = parsing.typed(given.structured_outputs_config or {}, _StructuredOutputs, flag)
    if structured.reasoning_parser not in ("", *REASONING_PARSERS):
        raise SetupError(f"{flag}: reasoning_parser is none of {', '.join(REASONING_PARSERS)}.")
    if given.chat_template and mode != "auto":
        raise SetupError("--chat-template and --tokenizer-mode both set the chat format. Drop one.")
    return PromptOptions(
        chat_template=given.chat_template,
        seed=given.seed,
        returns_experts=given.enable_return_routed_experts,
        joins_parts=given.chat_template_content_format == "string",
        template_defaults=given.default_chat_template_kwargs or {},
        max_logprobs=None if given.max_logprobs < 0 else given.max_logprobs,
        tokenizer_mode=mode,
        tool_format=given.tool_call_parser,
        scheduling_policy=given.scheduling_policy,
        reasoning_parser=given.reasoning_parser or structured.reasoning_parser or None,
        generation_config=given.generation_config,
        generation_overrides=given.override_generation_config or {},
    )
