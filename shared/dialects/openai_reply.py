"""What OpenAI's completions and chat replies have in common: the envelope, usage and chunks."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from baton.shared.dialects.dialect import Json, Reply, TokenBytes
from baton.shared.dialects.logprobs import LogprobFormats
from baton.shared.protocol import handoff
from baton.shared.protocol.body import convert
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import Event, NewToken, PromptComputed
from baton.shared.protocol.limits import TopCount
from baton.shared.protocol.sampling import TokenLogprobs
from baton.shared.protocol.task import Task

DONE = b"data: [DONE]\n\n"


def server_sent_event(payload: Json) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


def stream_error(error: ApiError) -> bytes:
    return server_sent_event(error.body()) + DONE


class ReplyOptions(msgspec.Struct, frozen=True):
    """What these two dialects keep in `Task.reply_options`."""

    include_usage: bool = False
    continuous_usage: bool = False
    token_ids: bool = False
    prompt_logprobs: TopCount | None = None  # how many alternatives that field shows
    hides_answer: bool = False  # for a max_tokens of 0, where the engine still makes one token
    hides_reasoning: bool = False
    named_tool: bool = False  # whether tool_choice named one function


class OpenAIReply(Reply):
    def __init__(self, task: Task, token_bytes: TokenBytes, id_prefix: str, kind: str) -> None:
        self.task = task
        self.options = convert(task.reply_options, ReplyOptions)
        self.formats = LogprobFormats(token_bytes)
        self._head = {
            "id": f"{id_prefix}-{task.id}",
            "created": task.created,
            "model": task.model,
            "object": kind,
            "system_fingerprint": task.fingerprint,
        }
        self._computed: dict[int, PromptComputed] = {}
        self._begun: set[int] = set()  # choices
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in task.prompts)
        self._cached_tokens = self._completion_tokens = 0

    @abstractmethod
    def content(self, choice: int, tokens: Sequence[NewToken], first: bool) -> Json:
        """The dialect's own fields of a choice, for all of its tokens or for one chunk's."""

    def envelope(self, choices: list[Json]) -> Json:
        return self._head | {"choices": choices}

    def prompt_logprobs(self, choice: int) -> Sequence[TokenLogprobs]:
        """They are empty for a replayed token, whose chunk is discarded."""
        computed = self._computed.get(choice // self.task.samples)
        return computed.logprobs if computed else ()

    def chunk(self, event: Event) -> bytes:
        if isinstance(event, PromptComputed):
            self._note(event)
            return b""
        chunk = self.envelope([self._choice([event])])
        return server_sent_event(chunk | self._usage() if self.options.continuous_usage else chunk)

    def closing(self) -> bytes:
        if not self.options.include_usage:
            return DONE
        return server_sent_event(self.envelope([]) | self._usage()) + DONE

    def whole(self, events: list[Event]) -> Json:
        answers: defaultdict[int, list[NewToken]] = defaultdict(list)
        for event in events:
            if isinstance(event, PromptComputed):
                self._note(event)
            else:
                answers[event.choice].append(event)
        choices = [self._choice(answers[choice]) for choice in sorted(answers)]
        reply = self.envelope(choices) | self._usage()
        computed = (self._computed[number] for number in sorted(self._computed))
        if tickets := [each.ticket for each in computed if each.ticket]:
            reply[handoff.FIELD] = handoff.Ticket.joined(tickets)
        return reply

    def _note(self, event: PromptComputed) -> None:
        self._computed[event.prompt] = event
        self._cached_tokens += event.cached_tokens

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
        if options.token_ids and first:
            choice["prompt_token_ids"] = self.task.prompts[index // self.task.samples].tokens
        if options.prompt_logprobs is not None and first:
            rows = self.prompt_logprobs(index)
            choice["prompt_logprobs"] = self.formats.for_prompt(rows, options.prompt_logprobs)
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
