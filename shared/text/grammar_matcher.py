"""Follows one answer through its grammar, and says which tokens may come next."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from llguidance import LLMatcher

from baton.shared.protocol.errors import ApiError

_RESERVE_SECONDS, _MASK_SECONDS = 0.5, 0.02  # A usual mask takes well under 1 ms.


@dataclass
class _TimeBudget:
    """The processor time that one request's masks may still take. It is limited because every
    other request waits for them. Each mask earns _MASK_SECONDS, up to _RESERVE_SECONDS."""

    seconds: float = _RESERVE_SECONDS

    def mask(self, matcher: LLMatcher) -> bytes:
        start, mask = time.thread_time(), matcher.compute_bitmask()
        spent = time.thread_time() - start
        self.seconds = min(self.seconds + _MASK_SECONDS, _RESERVE_SECONDS) - spent
        return mask


@dataclass(frozen=True)
class GrammarMatcher:
    """An answer's position in its grammar, which depends on the answer's tokens alone."""

    matcher: LLMatcher
    request_field: str  # for error messages
    budget: _TimeBudget = field(default_factory=_TimeBudget)

    @property
    def failure(self) -> ApiError | None:
        if self.budget.seconds < 0:
            return refusal(self.request_field, "it takes too long for each token")
        if self.matcher.is_error():
            return refusal(self.request_field, self.matcher.get_error())
        return None

    def copy(self) -> "GrammarMatcher":
        """The copy advances on its own, but shares the time budget."""
        return GrammarMatcher(self.matcher.deep_copy(), self.request_field, self.budget)

    def push(self, token: int) -> None:
        self.matcher.consume_token(token)

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """A bitmask of the allowed next tokens, and one more after each draft token for as long
        as the grammar accepts the drafts. After a failure there are no masks."""
        if self.failure:
            return []
        masks = [self.budget.mask(self.matcher)]
        ahead = self.copy() if drafts else self
        for draft in drafts:
            if not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            ahead.push(draft)
            mask = self.budget.mask(ahead.matcher)
            if ahead.failure:
                break
            masks.append(mask)
        return masks


def refusal(request_field: str, reason: str) -> ApiError:
    """The error for a client. It drops llguidance's quotes from a grammar the client never saw."""
    reason = re.sub(r"\Aat \d+\(\d+\): |<non-verbose/>|\n\s*\d+ \|.*", "", reason, flags=re.DOTALL)
    reason = "nothing matches it" if reason.startswith("NoExtension") else reason
    message = f"{request_field} cannot be enforced: {' '.join(reason.split())[:300]}"
    return ApiError(message, request_field)
