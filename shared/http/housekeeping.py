"""Decides when a server collects its garbage and returns memory to the system."""

import asyncio
import gc

from baton.shared.http.admission import Admission
from baton.shared.machine import return_free_memory

TICK_SECONDS = 0.5
_POSTPONED = 100  # the factor by which full collections are rarer while a server is crowded
_CROWD = 256  # requests


async def keep_house(admission: Admission) -> None:
    """A full collection visits every token of every request and stops all threads, so it waits
    while there are large requests or very many. Meanwhile young objects are collected often, so
    that few long lists are among them. Memory is returned when the last large request has left,
    and when the server falls idle."""
    gc.freeze()  # What was loaded at the start stays, and need not be visited.
    young, middle, old = gc.get_threshold()
    tidied = tidied_large = seen = 0
    crowded = False
    try:
        while True:
            await asyncio.sleep(TICK_SECONDS / 10 if crowded else TICK_SECONDS)
            idle, seen = not admission.admitted and admission.ended == seen, admission.ended
            large = admission.has_large_requests
            crowded = large or admission.admitted > _CROWD
            gc.set_threshold(young, middle, old * _POSTPONED if crowded else old)
            if not large and (admission.large_ended > tidied_large or (idle and seen > tidied)):
                tidied, tidied_large = seen, admission.large_ended
                gc.collect()
                await asyncio.to_thread(return_free_memory)
            elif crowded:
                gc.collect(generation=1)
    finally:
        gc.set_threshold(young, middle, old)
