"""OpenAI's completions API."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from baton.shared.dialects import openai_request
from baton.shared.dialects.dialect import Dialect, Json, TokenBytes
from baton.shared.dialects.logprobs import Entries
from baton.shared.dialects.openai_reply import BATCH, OpenAIReply, OpenAIStream
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import NewToken
from baton.shared.protocol.limits import MAX_CHOICES, NonNegative, TokenId, TopCount
from baton.shared.protocol.request import GenerationRequest, PromptInputs
from baton.shared.protocol.task import Task

_CHAT_ONLY: openai_request.Unsupported = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "reasoning_effort": (),
    "continue_final_message": (False,),
}
UNSUPPORTED = openai_request.UNSUPPORTED | _CHAT_ONLY


class CompletionBody(openai_request.OpenAIBody, frozen=True, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True
    echo: bool = False
    max_tokens: NonNegative = 16  # 0 needs echo
    logprobs: TopCount | None = None

    def inputs(self) -> PromptInputs:
        return PromptInputs(
            prompts=self._prompts(),
            field="prompt",
            add_special_tokens=self.add_special_tokens,
            truncation=self.truncation(),
        )

    def _prompts(self) -> Sequence[str | list[int]]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        given = self.prompt
        if isinstance(given, str):
            return [given]
        if not given or not isinstance(given[0], str | list):
            return [convert(given, list[TokenId], "prompt")]
        if len(given) * self.n > MAX_CHOICES:
            message = f"prompt holds {len(given)} prompts, but prompts times n may be {MAX_CHOICES}"
            raise ApiError(f"{message} at most. Send several requests.", "prompt")
        return convert(given, list[str | list[TokenId]], "prompt")


def read(body: Body) -> CompletionBody:
    return openai_request.read(body, CompletionBody, UNSUPPORTED)


def parse(body: Body) -> GenerationRequest:
    asked = read(body)
    max_tokens = asked.max_completion_tokens or asked.max_tokens
    if max_tokens == 0 and not asked.echo:
        raise ApiError("max_tokens must be at least 1, or else echo must be true.", "max_tokens")
    wanted = asked.prompt_logprobs, asked.logprobs if asked.echo else None
    return GenerationRequest(
        inputs=asked.inputs(),
        sampling=replace(asked, max_tokens=max(1, max_tokens)),
        model=asked.model,
        logprobs=asked.logprobs,
        prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        prompt_logprobs_field="echo" if asked.prompt_logprobs is None else "prompt_logprobs",
        constraint=asked.constraint(),
        keeps_prompt_text=asked.echo,
        cache_salt=asked.cache_salt,
        priority=asked.priority,
        stream=asked.stream,
        reply_options=asked.reply_options() | {"hides_answer": max_tokens == 0},
    )


class CompletionReply(OpenAIReply):
    def __init__(self, task: Task, token_bytes: TokenBytes) -> None:
        super().__init__(task, token_bytes, "cmpl", "text_completion")

    def opening(self, choice: int) -> Iterator[Json]:
        """With `echo`, the prompt comes first."""
        prompt, count = self.task.prompts[choice // self.task.samples], self.task.sampling.logprobs
        if prompt.text is None:
            return
        yield {"text": prompt.text}
        if count is None:
            return
        scored = (each.entries[: count + 1] for each in self.prompt_logprobs(choice))
        rows = itertools.chain([None], scored)  # Nothing predicts a prompt's first token.
        for start in range(0, len(prompt.tokens), BATCH):
            part, batch = slice(start, start + BATCH), list(itertools.islice(rows, BATCH))
            tokens, offsets = prompt.tokens[part], prompt.offsets[part]
            yield {"logprobs": self.formats.for_completion(tokens, batch, offsets)}

    def content(self, choice: int, tokens: Sequence[NewToken], first: bool) -> Json:
        text = "".join(each.text for each in tokens)
        if self.task.sampling.logprobs is None:
            return {"text": text, "logprobs": None}
        echoed = len(self.task.prompts[choice // self.task.samples].text or "")
        ids, offsets = [each.token for each in tokens], [echoed + each.offset for each in tokens]
        rows: list[Entries | None] = [t.logprobs.entries if t.logprobs else None for t in tokens]
        return {"text": text, "logprobs": self.formats.for_completion(ids, rows, offsets)}


DIALECT = Dialect("/v1/completions", "prompt", parse, CompletionReply, OpenAIStream())
