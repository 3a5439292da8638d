"""Turns a task's events into the output of `LLM`."""

import io
from collections.abc import Callable

import numpy as np

from baton.logprobs import Logprob
from baton.outputs import CompletionOutput, RequestOutput
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.sampling import TokenLogprobs
from baton.shared.protocol.task import Task

TokenText = Callable[[int], str] | None  # None if the outputs are to have no text


def request_output(
    request_id: str, prompt: str | None, task: Task, events: list[Event], token_text: TokenText
) -> RequestOutput:
    (computed,) = (event for event in events if isinstance(event, PromptComputed))
    answers: list[list[NewToken]] = [[] for _ in range(task.samples)]
    for event in events:
        if isinstance(event, NewToken):
            answers[event.choice].append(event)
    prompt_logprobs = [None, *(_by_token(each, token_text) for each in computed.logprobs)]
    return RequestOutput(
        request_id=request_id,
        prompt=prompt,
        prompt_token_ids=task.prompts[0].tokens,
        prompt_logprobs=None if task.sampling.prompt_logprobs is None else prompt_logprobs,
        outputs=[_completion(answer, token_text) for answer in answers],
        num_cached_tokens=computed.cached_tokens,
    )


def _completion(answer: list[NewToken], token_text: TokenText) -> CompletionOutput:
    rows, last = [each.logprobs for each in answer if each.logprobs], answer[-1]
    return CompletionOutput(
        index=last.choice,
        text="".join(each.text for each in answer) if token_text else "",
        token_ids=[each.token for each in answer],
        cumulative_logprob=sum(row.entries[0][1] for row in rows) if rows else None,
        logprobs=[_by_token(row, token_text) for row in rows] or None,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        routed_experts=np.load(io.BytesIO(last.experts)) if last.experts else None,
    )


def _by_token(row: TokenLogprobs, token_text: TokenText) -> dict[int, Logprob]:
    return {
        token: Logprob(logprob, position or row.rank, token_text(token) if token_text else None)
        for position, (token, logprob) in enumerate(row.entries)
    }
