"""A model that would say a given text has its reasoning closed after so many tokens."""

import pytest

from baton.shared.protocol.task import OutputFormat
from baton.shared.text.harmony import ANALYSIS, ASSISTANT, END, FINAL, MESSAGE, REASONING_PARSER
from baton.shared.text.thinking_budget import ThinkingBudget
from tests.support.grammars import Grammars, allowed

BEGUN, POSSIBLE = OutputFormat("begun", "hermes"), OutputFormat("possible")
HARMONY = OutputFormat("possible", "openai", reasoning_format=REASONING_PARSER)
THOUGHT = ANALYSIS + MESSAGE


@pytest.fixture(scope="module", params=[True, False], ids=["special tags", "spelled tags"])
def tokenizer(request, tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("budget"), request.param).tokenizer


def said(tokenizer, form, budget, pieces):
    """The model goes on with its pieces after whatever is forced."""
    budget, tokens = ThinkingBudget(budget, form, tokenizer), []
    for token in (token for piece in pieces for token in tokenizer.encode(piece, False)):
        while budget.forced is not None:
            tokens.append(budget.forced)
            budget.push(budget.forced)
        tokens.append(token)
        budget.push(token)
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("form", "budget", "pieces", "expected"),
    [
        (BEGUN, 2, ["a b c d"], "a b</think> c d"),
        (BEGUN, 0, ["a"], "</think>a"),
        (POSSIBLE, 1, ["<think>", "a b"], "<think>a</think> b"),
        (POSSIBLE, 0, ["a", "<think>", "b c"], None),
        (BEGUN, 9, ["a", "<", "/th", "ink", ">", " b" * 20], None),
        (BEGUN, 9, ["a", "<tool_call>", " b" * 20], None),
        (HARMONY, 1, [THOUGHT, "a", ASSISTANT, " to=f"], f"{THOUGHT}a{END}{ASSISTANT} to=f"),
        (
            HARMONY,
            1,
            [THOUGHT, "a", ASSISTANT, THOUGHT, "b c"],
            f"{THOUGHT}a{END}{ASSISTANT}{THOUGHT}{END}{ASSISTANT}{FINAL}{MESSAGE}b c",
        ),
        (HARMONY, 0, [" to=functions.f", THOUGHT, "{ }"], None),
    ],
)
def test_only_reasoning_that_is_still_open_is_closed(tokenizer, form, budget, pieces, expected):
    assert said(tokenizer, form, budget, pieces) == (expected or "".join(pieces))


def test_drafts_stop_short_of_a_forced_token(tokenizer):
    words, closing = tokenizer.encode("a b c d e f", False), tokenizer.encode("</think>", False)
    assert [ThinkingBudget(n, BEGUN, tokenizer).usable(words) for n in (0, 1, 3, 7)] == [0, 0, 2, 6]
    assert ThinkingBudget(4, BEGUN, tokenizer).usable(closing + words) == len(closing + words)


def test_the_closing_waits_while_the_grammar_forbids_it(tokenizer):
    budget, size = ThinkingBudget(0, BEGUN, tokenizer), tokenizer.size // 8 + 1
    (mask,) = budget.masks([b"\xff" * size])
    assert allowed(mask, budget.forced) and int.from_bytes(mask).bit_count() == 1
    assert budget.masks([]) == [mask]
    assert budget.masks([forbidding := b"\x01" + bytes(size)]) == [forbidding]
    forced = budget.forced
    budget.push(0)
    assert budget.forced == forced
