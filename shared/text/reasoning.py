"""The tags that enclose a model's reasoning, and which of them a checkpoint uses."""

from collections.abc import Container
from dataclasses import dataclass

from baton.shared.protocol.task import Reasoning
from baton.shared.text import harmony

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    openings: tuple[str, ...] = (THINK,)  # An answer may begin with any. The first is the bare tag.
    closing: str = END_THINK
    in_content: bool = False  # whether the reasoning stays in the content, between its tags

    @property
    def markers(self) -> str:
        return self.openings[0] + self.closing

    def after(self, prompt_ending: str) -> Reasoning:
        """A template may open the reasoning, close it empty, or leave the choice to the model."""
        ending = prompt_ending.rstrip()
        if ending.endswith(self.closing):
            return "none"
        return "begun" if ending.endswith(self.openings[0].rstrip()) else "possible"


_FORMATS = (
    ReasoningFormat("think"),
    ReasoningFormat("glm45", (THINK, "\n" + THINK)),
    ReasoningFormat("mistral", ("[THINK]",), "[/THINK]"),
    ReasoningFormat("gemma4", ("<|channel>thought\n",), "<channel|>"),
    ReasoningFormat("minimax_m2_append_think", in_content=True),
)
# These tags only tell where a prompt has left off. An answer is read by its messages' headers.
HARMONY = ReasoningFormat(
    harmony.REASONING_PARSER,
    (harmony.ANALYSIS + harmony.MESSAGE,),
    harmony.END + harmony.ASSISTANT + harmony.FINAL + harmony.MESSAGE,
)
REASONING_FORMATS = {each.name: each for each in (*_FORMATS, HARMONY)}
ALL_TAGS = "".join(each.markers for each in _FORMATS)

# vLLM's name for each parser, and its format.
REASONING_PARSERS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4"), "think"),
    **dict.fromkeys(("qwen3", "kimi_k2", "minimax_m2"), "think"),
    **dict.fromkeys(("glm45", "glm47"), "glm45"),
    **{name: name for name in ("mistral", "gemma4", "minimax_m2_append_think", HARMONY.name)},
    "none": None,
}
# A template uses the first of these formats whose texts it holds all.
_SIGNS = {
    "mistral": ("[THINK]",),
    "gemma4": ("<|channel>thought",),
    "glm45": (THINK, "<arg_key>"),
    "think": (THINK,),
}


def reasoning_in(template: str) -> ReasoningFormat | None:
    found = (name for name, signs in _SIGNS.items() if all(sign in template for sign in signs))
    return REASONING_FORMATS.get(next(found, ""))


def reasoning_named(parser: str, added_tokens: Container[str]) -> ReasoningFormat | None:
    """The format for one of `REASONING_PARSERS`. Mistral's first reasoning models have no token for
    their tags, and write those of the others."""
    if parser == "mistral" and "[THINK]" not in added_tokens:
        return REASONING_FORMATS["think"]
    return REASONING_FORMATS.get(REASONING_PARSERS[parser] or "")
