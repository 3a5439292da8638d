"""Compares the workers' fingerprints."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from baton.router.worker import Role, Worker
from baton.shared.protocol.routed import KV_PARTS, Status

log = logging.getLogger(__name__)


class _Fingerprint(NamedTuple):
    """A worker's fingerprint and role. A prefill worker supplies only a KV cache, so its chat
    template, its sampling defaults and so on decide nothing."""

    role: Role
    parts: tuple[tuple[str, str], ...]  # A server that is not Baton has none.

    @classmethod
    def of(cls, status: Status, role: Role) -> "_Fingerprint":
        return cls(role, tuple(status.parts.items()))

    def differences(self, others: Iterable["_Fingerprint"]) -> list[str]:
        """Returns the names of the parts in which any of `others` differs from this one."""
        ours, names = dict(self.parts), dict[str, None]()
        for other in others:
            theirs = dict(other.parts)
            compared = ours | theirs if self.role == other.role == "decode" else KV_PARTS
            names |= dict.fromkeys(name for name in compared if ours.get(name) != theirs.get(name))
        return list(names)


def differences(workers: Iterable[Worker], fleet: Iterable[Worker]) -> dict[Worker, list[str]]:
    """Returns the parts in which each of `workers` differs from a healthy worker of the fleet. Of
    a worker that does not answer, none are known."""
    healthy = {_Fingerprint.of(each.status, each.role) for each in fleet if each.healthy}

    def of(worker: Worker) -> list[str]:
        answers = worker.healthy or worker.refused
        return _Fingerprint.of(worker.status, worker.role).differences(healthy) if answers else []

    return {worker: of(worker) for worker in workers}


def objection(worker: Worker, role: Role, fleet: Iterable[Worker]) -> str | None:
    """Says how `worker` in that role would differ from the workers that the fleet has accepted. One
    that is down still counts, so that it cannot come back as something else."""
    accepted = {_Fingerprint.of(each.accepted, each.role) for each in fleet if each.accepted}
    names = _Fingerprint.of(worker.status, role).differences(accepted)
    if worker.updating:  # The fleet has two versions while it rolls.
        names = [name for name in names if name not in ("weights", "kernels")]
    return f"it differs from the fleet in its {', '.join(names)}" if names else None


def warn_if_unlike(worker: Worker, fleet: Iterable[Worker]) -> None:
    if not worker.updating and (names := differences([worker], fleet)[worker]):
        log.warning(
            "The %s worker at %s differs from other workers in its %s, so the same request may get "
            "different answers. Each request stays among workers that are alike. GET /workers "
            "shows the fingerprints, and --require-same-fingerprint refuses such a worker.",
            *(worker.role, worker.url, ", ".join(names)),
        )


def warn_if_changed(worker: Worker) -> None:
    before = _Fingerprint.of(worker.accepted or worker.status, worker.role)
    names = _Fingerprint.of(worker.status, worker.role).differences([before])
    if names and not worker.updating:
        log.warning(
            "The %s worker at %s has come back with a change in its %s, so its answers may change.",
            *(worker.role, worker.url, ", ".join(names)),
        )
