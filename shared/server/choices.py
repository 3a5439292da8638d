"""One choice of a reply, from its committed tokens: all at once, or one for each chunk."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from baton.shared.protocol.replies import Json
from baton.shared.protocol.requests import ChatRequest, CompletionRequest
from baton.shared.protocol.sampling import Output, PromptLogprob
from baton.shared.server.logprobs import Logprobs, Row
from baton.shared.server.planning import Prompt
from baton.shared.text.reader import AnswerReader, Part


class Choice(ABC):
    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        prompt: Prompt,
        scores: list[PromptLogprob],
        logprobs: Logprobs,
    ) -> None:
        """`scores` may still be empty: they are whole by the first token."""
        self._asked = request
        self._prompt = prompt
        self._scores = scores
        self._logprobs = logprobs
        self._begun = False

    def add(self, outputs: Sequence[Output], streamed: bool) -> Json:
        last, request = outputs[-1], self._asked
        choice: Json = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
        if request.wants_no_tokens:  # The engine has made one token all the same.
            outputs, choice = [], {"finish_reason": "length", "stop_reason": None}
        choice |= self._content(outputs, streamed)
        if request.return_token_ids:
            choice["token_ids"] = [output.sampled.token for output in outputs]
            choice |= {} if self._begun else {"prompt_token_ids": self._prompt.tokens}
        if (count := request.prompt_logprobs) is not None and not self._begun:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(self._scores, count)
        self._begun = True
        return choice

    @abstractmethod
    def _content(self, outputs: Sequence[Output], streamed: bool) -> Json: ...


class CompletionChoice(Choice):
    _offset = 0  # in characters

    def _content(self, outputs: Sequence[Output], streamed: bool) -> Json:
        text, count = "".join(output.text for output in outputs), self._asked.alternatives
        echo = None if self._begun else self._prompt.echo
        if count is None:
            return {"text": (echo or "") + text, "logprobs": None}
        tokens = [output.sampled.token for output in outputs]
        rows: list[Row | None] = [output.sampled.logprobs for output in outputs]
        if echo is not None:
            tokens = self._prompt.tokens + tokens
            rows = [None, *(scored.logprobs[: count + 1] for scored in self._scores), *rows]
        lengths = map(self._logprobs.characters, tokens)
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        logprobs = self._logprobs.for_completion(tokens, rows, offsets)
        return {"text": (echo or "") + text, "logprobs": logprobs}


class ChatChoice(Choice):
    def __init__(
        self,
        request: ChatRequest,
        prompt: Prompt,
        scores: list[PromptLogprob],
        logprobs: Logprobs,
        name: str,
    ) -> None:
        """`name` goes into the ids of its calls, which so stay the same after a failover."""
        super().__init__(request, prompt, scores, logprobs)
        self._name = name
        self._shows_reasoning = request.include_reasoning
        self._reader = AnswerReader(prompt.form)
        self._calls = 0

    def _content(self, outputs: Sequence[Output], streamed: bool) -> Json:
        finish_reason, calling = outputs[-1].finish_reason, self._prompt.form.calling
        parts = self._reader.push("".join(each.text for each in outputs), bool(finish_reason))
        message = ({} if self._begun else {"role": "assistant"}) | self._message(parts, streamed)
        rows = [output.sampled.logprobs for output in outputs if output.sampled.logprobs]
        choice = {
            "delta" if streamed else "message": message,
            "logprobs": self._logprobs.for_chat(rows) if rows else None,
        }
        # Calls that a stop has cut are not whole. OpenAI ends a named call with "stop".
        ended_well = finish_reason == "stop" and outputs[-1].stop_reason is None
        called = ended_well and self._calls and calling and not calling.named
        return choice | ({"finish_reason": "tool_calls"} if called else {})

    def _message(self, parts: Sequence[Part], streamed: bool) -> Json:
        content = "".join(text for kind, text in parts if kind == "content")
        reasoning = "".join(text for kind, text in parts if kind == "reasoning")
        calls = self._read_calls(parts)
        message: Json = {"content": None if calls and not content else content}
        if reasoning and self._shows_reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            indexed = [{"index": number} | call for number, call in calls.items()]
            message["tool_calls"] = indexed if streamed else list(calls.values())
        return message

    def _read_calls(self, parts: Sequence[Part]) -> dict[int, Json]:
        """What is new of each call, by its number."""
        calls: dict[int, Json] = {}
        for kind, text in parts:
            if kind == "name":
                calls[self._calls] = {
                    "id": f"call_{self._name}_{self._calls}",
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                self._calls += 1
            elif kind == "arguments":
                call = calls.setdefault(self._calls - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        return calls
