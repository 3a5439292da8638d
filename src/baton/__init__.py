"""Baton: an LLM server that splits prefill from decode. docs/python.md describes this API."""

from typing import TYPE_CHECKING, Any

from baton.inputs import TextPrompt, TokensPrompt
from baton.logprobs import Logprob
from baton.outputs import CompletionOutput, RequestOutput
from baton.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from baton.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    """`LLM` is imported on first use, because it loads torch, which the router does without."""
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from baton.llm import LLM

    return LLM
