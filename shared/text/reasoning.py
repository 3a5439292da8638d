"""The tags that enclose a model's reasoning."""

from baton.shared.protocol.task import Reasoning

THINK, END_THINK = "<think>", "</think>"


def reasoning_after(prompt_ending: str) -> Reasoning:
    """A chat template may open the reasoning, close it empty, or leave the choice to the model."""
    ending = prompt_ending.rstrip()
    if ending.endswith(END_THINK):
        return "none"
    return "begun" if ending.endswith(THINK) else "possible"
