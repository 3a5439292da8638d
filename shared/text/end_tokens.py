"""Corrects a checkpoint's end tokens for the families that have several. GGUF files and early
releases list only some of them, so the model would go on to make up a tool's result."""

from collections.abc import Iterable, Mapping

from baton.shared.text import harmony

_HARMONY = {harmony.RETURN, harmony.CALL}
_GEMMA4 = {"<eos>", "<turn|>", "<|tool_response>"}


def corrected_ends(stated: Iterable[int], added_tokens: Mapping[str, int]) -> set[int]:
    """A family is known by having all of its end tokens among the `added_tokens`."""
    ends = set(stated)
    for texts in (_HARMONY, _GEMMA4):
        if texts <= added_tokens.keys():
            ends |= {added_tokens[text] for text in texts}
    if added_tokens.keys() >= _HARMONY | {harmony.END}:
        ends.discard(added_tokens[harmony.END])  # It ends other models' answers, but not here.
    return ends
