"""What OpenAI's completions and chat replies have in common: the envelope, usage and chunks."""

import base64
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec

from baton.shared.dialects.choice_draft import ChoiceDraft
from baton.shared.dialects.dialect import Json, Reply, TokenBytes
from baton.shared.dialects.logprobs import LogprobFormats
from baton.shared.dialects.long_json import encode_in_steps
from baton.shared.protocol import cost, handoff
from baton.shared.protocol.body import convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.limits import TopCount
from baton.shared.protocol.pacing import Steps, at_once
from baton.shared.protocol.sampling import TokenLogprobs
from baton.shared.protocol.stream_format import StreamFormat
from baton.shared.protocol.task import Task

DONE = b"data: [DONE]\n\n"
BATCH = 32  # tokens, or logprobs, that are rendered in one go


def server_sent_event(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


class OpenAIStream(StreamFormat):
    def failure(self, error: ApiError, task: Task | None, events: int) -> bytes:
        return server_sent_event(error.body()) + DONE


class ReplyOptions(msgspec.Struct, frozen=True):
    """What these two dialects keep in `Task.reply_options`."""

    include_usage: bool = False
    continuous_usage: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False  # whether logprobs name each token by its id
    prompt_logprobs: TopCount | None = None  # how many alternatives that field shows
    hides_answer: bool = False  # for a max_tokens of 0, where the engine still makes one token
    hides_reasoning: bool = False
    named_tool: bool = False  # whether tool_choice named one function


class OpenAIReply(Reply):
    def __init__(self, task: Task, token_bytes: TokenBytes, id_prefix: str, kind: str) -> None:
        self.task = task
        self.options = convert(task.reply_options, ReplyOptions)
        self.formats = LogprobFormats(token_bytes, self.options.tokens_as_ids)
        self._head = {
            "id": f"{id_prefix}-{task.id}",
            "created": task.created,
            "model": task.model,
            "object": kind,
            "system_fingerprint": task.fingerprint,
        }
        self._computed: dict[int, PromptComputed] = {}
        self._begun: set[int] = set()  # choices
        self._drafts: dict[int, ChoiceDraft] = {}  # of a whole reply's choices
        self._batch = max(1, BATCH // (1 + (task.sampling.logprobs or 0)))
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in task.prompts)
        self._cached_tokens = self._completion_tokens = 0
        self._repeats = self.repeated_bytes() > 0

    @abstractmethod
    def content(self, choice: int, tokens: Sequence[NewToken], first: bool) -> Json:
        """The dialect's own fields of a choice, for its next tokens. A whole reply merges them as
        `ChoiceDraft` does, and there all of a choice's parts come with its last token."""

    def opening(self, choice: int) -> Iterable[Json]:
        """What a choice has before its first token, in small pieces like those of `content`."""
        return ()

    def envelope(self, choices: list[Json]) -> Json:
        return self._head | {"choices": choices}

    def prompt_logprobs(self, choice: int) -> Sequence[TokenLogprobs]:
        """Returns the logprobs of a choice's prompt, or none during a replay, which is not sent."""
        computed = self._computed.get(choice // self.task.samples)
        return computed.logprobs if computed else ()

    def repeated_bytes(self) -> int:
        task, scored = self.task, self.task.sampling.prompt_logprobs
        each = cost.TOKEN_BYTES * self.options.token_ids
        each += 0 if scored is None else cost.token_bytes(scored)
        texts = sum(len(prompt.text) + 1 for prompt in task.prompts if prompt.text is not None)
        return task.samples * (texts + each * self._prompt_tokens)

    def repeats_prompt(self, event: Event) -> bool:
        return self._repeats and isinstance(event, NewToken) and event.choice not in self._begun

    def chunk(self, event: Event) -> bytes:
        if isinstance(event, PromptComputed):
            self._note(event)
            return b""
        if self.repeats_prompt(event):
            return b"".join(at_once(self.chunk_in_steps(event)))
        return server_sent_event(self._as_chunk(self._choice([event])))

    def chunk_in_steps(self, event: Event) -> Steps[list[bytes]]:
        if not (isinstance(event, NewToken) and self.repeats_prompt(event)):
            return [self.chunk(event)]
        draft = yield from self._begin(event.choice)
        draft.merge(self._choice([event]))
        return [b"data: ", *(yield from encode_in_steps(self._as_chunk(draft.fields))), b"\n\n"]

    def closing(self) -> bytes:
        if not self.options.include_usage:
            return DONE
        return server_sent_event(self.envelope([]) | self._usage()) + DONE

    def add(self, event: Event) -> Steps[None]:
        if isinstance(event, PromptComputed):
            self._note(event)
            return
        if (draft := self._drafts.get(event.choice)) is None:
            draft = self._drafts[event.choice] = yield from self._begin(event.choice)
        draft.unrendered.append(event)
        if event.finish_reason or len(draft.unrendered) >= self._batch:
            draft.keep_parts(part for token in draft.unrendered for part in token.parts)
            tokens = [replace(token, parts=()) for token in draft.unrendered]
            tokens[-1].parts = draft.parts if event.finish_reason else ()
            draft.merge(self._choice(tokens))
            draft.unrendered.clear()

    def body(self) -> Steps[list[bytes]]:
        choices = [self._drafts[choice].fields for choice in sorted(self._drafts)]
        reply = self.envelope(choices) | self._usage()
        computed = (self._computed[number] for number in sorted(self._computed))
        if tickets := [each.ticket for each in computed if each.ticket]:
            reply[handoff.FIELD] = handoff.Ticket.joined(tickets)
        return encode_in_steps(reply)

    def _as_chunk(self, choice: Json) -> Json:
        chunk = self.envelope([choice])
        return chunk | self._usage() if self.options.continuous_usage else chunk

    def _begin(self, choice: int) -> Steps[ChoiceDraft]:
        draft = ChoiceDraft(choice)
        for pieces in (self.opening(choice), self._prompt_fields(choice)):
            for piece in pieces:
                draft.merge(piece)
                yield
        return draft

    def _prompt_fields(self, choice: int) -> Iterator[Json]:
        if self.options.token_ids:
            yield {"prompt_token_ids": self.task.prompts[choice // self.task.samples].tokens}
        if (alternatives := self.options.prompt_logprobs) is not None:
            rows = self.prompt_logprobs(choice)
            for start in range(0, len(rows) or 1, BATCH):
                entries = self.formats.for_prompt(rows[start : start + BATCH], alternatives)
                yield {"prompt_logprobs": entries[1:] if start else entries}

    def _note(self, event: PromptComputed) -> None:
        if event.prompt not in self._computed:  # After a failover, a prompt's event comes twice.
            self._cached_tokens += event.cached_tokens
        self._computed[event.prompt] = event

    def _choice(self, tokens: Sequence[NewToken]) -> Json:
        options, last = self.options, tokens[-1]
        index, first = last.choice, last.choice not in self._begun
        self._begun.add(index)
        ending: Json = {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
        if options.hides_answer:
            tokens, ending = [], {"finish_reason": "length", "stop_reason": None}
        self._completion_tokens += len(tokens)
        choice = {"index": index} | ending | self.content(index, tokens, first)
        if options.token_ids:
            choice["token_ids"] = [each.token for each in tokens]
        if last.experts:
            choice["routed_experts"] = base64.b64encode(last.experts).decode()
        return choice

    def _usage(self) -> Json:
        return {
            "usage": {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": self._prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            }
        }
