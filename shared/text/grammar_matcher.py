"""Follows one answer through its grammar, and says which tokens may come next."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial

from llguidance import LLMatcher

from baton.shared.protocol.errors import ApiError
from baton.shared.text.work_thread import WorkThread

_RESERVE_SECONDS, _MASK_SECONDS = 0.5, 0.02  # A usual mask takes well under 1 ms.
_WAIT_SECONDS = 0.02  # How long a step waits for masks before it goes on without their answers.
# llguidance limits its work between two masks. A replay after a failover needs no masks, but
# without any it would reach that limit, and lose an answer that was valid.
_TOKENS_PER_REFILL = 8


class _Request:
    """What the answers of one request share: a thread for their masks, and the processor time
    that these may still take. Each mask earns _MASK_SECONDS, up to _RESERVE_SECONDS."""

    def __init__(self, field: str) -> None:
        self.field = field  # for error messages
        self.seconds = _RESERVE_SECONDS
        self.thread = WorkThread("masks")
        self.slow = False  # whether its last masks took longer than a step waits

    def mask(self, matcher: LLMatcher) -> bytes:
        start, mask = time.thread_time(), matcher.compute_bitmask()
        spent = time.thread_time() - start
        self.seconds = min(self.seconds + _MASK_SECONDS, _RESERVE_SECONDS) - spent
        return mask


class GrammarMatcher:
    """An answer's position in its grammar, which depends on the answer's tokens alone.

    `start` is never advanced. The work on a copy of it, which may be slow, is put off until masks
    are needed, so that it happens on the request's thread.
    """

    def __init__(self, start: LLMatcher, request: "_Request | str") -> None:
        """`request` is the field that asked for the grammar, unless this is a copy."""
        self._start = start
        self._request = _Request(request) if isinstance(request, str) else request
        self._matcher: LLMatcher | None = None
        self._tokens: list[int] = []
        self._consumed = 0  # how many of the tokens the matcher has seen
        self._drafts: list[int] = []
        self._masks: list[bytes] | None = None  # for those drafts
        self._job: futures.Future[None] | None = None

    @property
    def failure(self) -> ApiError | None:
        if self._request.seconds < 0:
            return refusal(self._request.field, "it takes too long for each token")
        if (matcher := self._caught_up()).is_error():
            return refusal(self._request.field, matcher.get_error())
        return None

    def copy(self) -> "GrammarMatcher":
        """The copy advances on its own, but belongs to the same request."""
        other = GrammarMatcher(self._start, self._request)
        other._tokens = self._tokens[:]
        return other

    def push(self, token: int) -> None:
        self._tokens.append(token)
        self._masks = None

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """A bitmask of the allowed next tokens, and one more after each draft token for as long
        as the grammar accepts the drafts. After a failure there are no masks."""
        if self._masks is None or not self._knows(drafts):
            self._drafts, self._masks = list(drafts), self._compute(drafts)
        return self._masks[: len(drafts) + 1]

    def _knows(self, drafts: Sequence[int]) -> bool:
        return self._masks is not None and self._drafts[: len(drafts)] == list(drafts)

    def _caught_up(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._start.deep_copy()
        for count, token in enumerate(self._tokens[self._consumed :], 1):
            if count % _TOKENS_PER_REFILL == 0:
                self._matcher.compute_bitmask()
            self._matcher.consume_token(token)
        self._consumed = len(self._tokens)
        return self._matcher

    def _compute(self, drafts: Sequence[int]) -> list[bytes]:
        if self.failure:
            return []
        matcher = self._caught_up()
        masks = [self._request.mask(matcher)]
        ahead = matcher.deep_copy() if drafts else matcher
        for draft in drafts:
            if not masks[-1][draft // 8] >> draft % 8 & 1 or self._request.seconds < 0:
                break
            ahead.consume_token(draft)
            mask = self._request.mask(ahead)
            if ahead.is_error():
                break
            masks.append(mask)
        return masks


def prepare_masks(
    wanted: Mapping[GrammarMatcher, Sequence[int]], wake: Callable[[], None]
) -> set[GrammarMatcher]:
    """Computes each matcher's masks for its drafts, off the event loop and with one thread for each
    request, so that a slow grammar holds up no other answer.

    It returns the matchers whose masks are late. They must be left alone until a later call no
    longer returns them, and `wake` is called on the event loop when that time has come.
    """
    if not wanted:
        return set()
    due: dict[_Request, dict[GrammarMatcher, list[int]]] = defaultdict(dict)
    for matcher, drafts in wanted.items():
        if not _busy(matcher) and not matcher._knows(drafts):
            due[matcher._request][matcher] = list(drafts)
    quick, jobs = [], []
    for request, matchers in due.items():
        is_quick = not request.slow
        jobs.append(job := request.thread.submit(partial(_compute_all, request, matchers)))
        quick += [job] * is_quick
        for matcher in matchers:
            matcher._job = job
    futures.wait(quick, _WAIT_SECONDS)
    for job in (job for job in jobs if not job.done()):
        asyncio.wrap_future(job).add_done_callback(lambda _: wake())
    return {matcher for matcher in wanted if _busy(matcher)}


def _busy(matcher: GrammarMatcher) -> bool:
    return matcher._job is not None and not matcher._job.done()


def _compute_all(request: _Request, matchers: Mapping[GrammarMatcher, list[int]]) -> None:
    start = time.thread_time()
    for matcher, drafts in matchers.items():
        matcher.masks(drafts)
    request.slow = time.thread_time() - start > _WAIT_SECONDS


def refusal(request_field: str, reason: str) -> ApiError:
    """The error for a client. It drops llguidance's quotes from a grammar the client never saw."""
    reason = re.sub(r"\Aat \d+\(\d+\): |<non-verbose/>|\n\s*\d+ \|.*", "", reason, flags=re.DOTALL)
    reason = "nothing matches it" if reason.startswith("NoExtension") else reason
    message = f"{request_field} cannot be enforced: {' '.join(reason.split())[:300]}"
    return ApiError(message, request_field)
