"""Plugs the prefill and decode packages into an engine. Any worker may have to serve a request
alone, so every engine gets the parts of both."""

from functools import partial

from baton.decode.adaptive import AdaptiveDrafter
from baton.decode.assistant import AssistantDrafter
from baton.decode.indexer import padded_indexer
from baton.decode.mtp import MtpDrafter
from baton.decode.ngram import NgramDrafter
from baton.prefill.indexer import FlatIndexer
from baton.shared.engine.runner import Drafter, DraftPrograms, RolePolicy
from baton.shared.ops.indexing import Indexers
from baton.shared.options import Speculation

INDEXERS = Indexers(decodes=padded_indexer, prompts=FlatIndexer())
GPU_MEMORY_ADVICE = "The GPU has too little free memory. Lower --gpu-memory-utilization."


def policy(speculation: Speculation | None = None) -> RolePolicy:
    """Returns the indexers and, with `speculation`, the drafter that an engine is to use."""
    return RolePolicy(INDEXERS, partial(_drafter, speculation) if speculation else None)


def _drafter(options: Speculation, programs: DraftPrograms | None) -> Drafter:
    if options.method == "auto":
        return AdaptiveDrafter()
    if options.method == "ngram":
        shortest = options.lookup_min or min(4, options.lookup_max or 4)
        longest = options.lookup_max or max(shortest, 2 * options.tokens)
        return NgramDrafter(options.tokens, shortest, longest)
    assert programs is not None
    kind = AssistantDrafter if programs.of_assistant else MtpDrafter
    return kind(options.tokens, programs.backend, programs.layer, programs.head)
