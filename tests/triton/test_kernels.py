"""The Triton back end's operations, one at a time."""

import itertools
import math
import random

import pytest
import torch

from baton.runtime.policy import INDEXERS
from baton.shared.errors import SetupError
from baton.shared.ops import selection
from baton.shared.ops.batch import Batch, WindowBlocks
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.encodings.rounded import FittedInt4
from baton.shared.ops.interface import CacheSpec, Draw, Matrices, MatrixFormat
from baton.shared.ops.probe.checks import CASES, wrong_bits
from baton.shared.ops.selection import select_backend
from baton.shared.ops.triton import attention, backend, program, sampling, self_check
from baton.shared.ops.triton.self_check import (
    is_batch_invariant,
    replays_prompts_rightly,
    replays_rightly,
)
from tests.support.kernels import as_stored, packed, run

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
_LARGE = exhaustive if backend.INTERPRETED else ()
NATIVE = select_backend("cpu", "auto")
_REPEATS = ": experts", ": many rows", ": a prompt", "fp32 cache"  # of paths that other cases take
_ALWAYS = "w8a8:", "w4a8:", "fp32:", "bf16:", "5 bits: many", "fp32 cache: grouped"


def _marks(case):
    if "many heads" in case.name:
        return slow if case.exact else _LARGE
    is_repeat = any(each in case.name for each in _REPEATS) and not case.name.startswith(_ALWAYS)
    return exhaustive if is_repeat else ()


@pytest.mark.parametrize("case", [pytest.param(c, id=c.name, marks=_marks(c)) for c in CASES])
def test_the_probe(triton, case):
    if case.exact:
        assert wrong_bits(triton, [case]) == {}
        return
    for got, wanted in zip(case.results(triton), case.results(NATIVE), strict=True):
        error = (got.double() - wanted.double()).norm() / wanted.double().norm()
        assert error < (1e-5 if "fp32" in case.name else 3e-3)


@pytest.mark.parametrize("encoding", [Int8.rotating(64), FittedInt4(), Floats(torch.bfloat16)])
@pytest.mark.parametrize("rows", [40, pytest.param(600, marks=slow)])
def test_every_tile_of_experts_gives_a_row_the_same_bits(triton, encoding, rows):
    """An expert has no rows, and with 600 the choices are sorted in several runs."""
    form, stack = MatrixFormat(40, 64, encoding, gated=True), torch.randn(4, 80, 64)
    x, choices = torch.randn(rows, 64), torch.tensor([0, 1, 3]).int()[torch.randint(3, (rows, 2))]

    def multiply(on, own):
        weights = Matrices(form, [each.to(on.device) for each in packed(on, stack, form).encoded])
        inputs, chosen = x[own].to(on.device), choices[own].to(on.device)
        return run(on, lambda ops: ops.grouped_linear(inputs, weights, chosen), len(inputs)).cpu()

    whole = multiply(triton, slice(None))
    assert whole[-1:].equal(multiply(triton, slice(-1, None)))
    assert whole[:3].equal(multiply(triton, slice(3)))
    tolerance = 1e-4 if isinstance(encoding, Floats) else 0
    torch.testing.assert_close(whole, multiply(NATIVE, slice(None)), rtol=tolerance, atol=tolerance)


def test_products_with_the_same_choices_may_have_different_tiles(triton):
    """The second product sorts again, so it must not look for its experts early."""
    forms = [MatrixFormat(*shape, Floats(torch.float32)) for shape in ((16, 32), (528, 16))]
    stacks = [torch.randn(2, form.outputs, form.inputs) for form in forms]
    x, choices = torch.randn(2, 32), torch.tensor([[0], [1]]).int()

    def multiply(on):
        up, down = (
            Matrices(form, [each.to(on.device) for each in packed(on, stack, form).encoded])
            for form, stack in zip(forms, stacks, strict=True)
        )
        inputs, chosen = x.to(on.device), choices.to(on.device)

        def forward(ops):
            return ops.grouped_linear(ops.grouped_linear(inputs, up, chosen), down, chosen)

        return run(on, forward, len(x)).cpu()

    torch.testing.assert_close(multiply(triton), multiply(NATIVE))


def attended(on, spec, dtype, rows, q, start, decodes=0):
    cache, blocks = on.new_cache(spec, len(rows), dtype), list(range(len(rows) // 16))[::-1]
    cache.write(torch.arange(len(rows)).int(), as_stored(rows, spec, dtype))
    batch, own = Batch(16, decodes=decodes), q.to(on.device)
    batch.add([0] * len(q), start, blocks, 1, window=WindowBlocks(0, blocks))
    sinks = torch.tensor([0.5, 3.0], device=on.device)
    return run(
        on, lambda ops: ops.attention(own, None, None, spec, 0.4, sinks), batch, {spec: cache}
    ).cpu()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize("window", [0, 270])
def test_spans_give_the_same_bits_in_one_program_or_in_many(triton, monkeypatch, dtype, window):
    spec, rows, q = CacheSpec(1, 32, window=window), torch.randn(528, 1, 32), torch.randn(20, 2, 16)
    divided = attended(triton, spec, dtype, rows, q, 505)
    assert attended(triton, spec, dtype, rows, q[-1:], 524, decodes=1).equal(divided[-1:])
    triton.launcher.enough_programs = 0
    assert attended(triton, spec, dtype, rows, q, 505).equal(divided)
    tolerance = 0 if dtype == torch.int8 else 0.01
    expected = attended(NATIVE, spec, dtype, rows, q, 505)
    torch.testing.assert_close(divided, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize("rate", [1, 4, 128])
def test_a_cache_gives_back_any_slots_that_were_written(triton, dtype, rate):
    """Each of the two writes has only a part of every group."""
    spec, slots = CacheSpec(1, 512 // rate, True, rate=rate), torch.randperm(256).int()
    rows = torch.randint(-128, 128, (256, 1, spec.stored_width(dtype))).to(dtype)
    cache, found = triton.new_cache(spec, 512, dtype), torch.empty_like(rows)
    for own in slice(100), slice(100, None):
        cache.write(slots[own] + 256, rows[own])
    cache.split(2)[1].read(slots, found)
    assert found.equal(rows)


def test_the_indexer_breaks_ties_as_the_native_one_in_chunks_of_rows(triton, monkeypatch):
    """Keys repeat, and many scores are zeros of either sign."""
    monkeypatch.setattr(attention, "_MOST_SCRATCH", 2500)
    spec, keys = CacheSpec(1, 32, shared_by_heads=True), torch.randn(9, 1, 32).repeat(128, 1, 1)
    q, weights = torch.randn(3, 2, 32), torch.tensor([[1.0, 2], [-1, -2], [1, -1]])

    def picks(on):
        cache, batch = on.new_cache(spec, len(keys), torch.int8), Batch(16, indexers=INDEXERS)
        cache.write(torch.arange(len(keys)).int(), as_stored(keys, spec, torch.int8))
        batch.add([0] * 3, 1100, range(72), 1)
        own = q.to(on.device), weights.to(on.device)
        return run(on, lambda ops: ops.select_keys(*own, spec, 240), batch, {spec: cache}).cpu()

    assert picks(triton).equal(picks(NATIVE))


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=_LARGE)])
def test_draws_are_the_native_ones(triton, monkeypatch, stride):
    """Many logits are tied, and the rows take several launches."""
    monkeypatch.setattr(sampling, "_MOST_LISTED", 1)
    cuts = itertools.product([0.01, 1, 30], [0, 1, 7, 9999], [1e-9, 0.6, 1], [0, 0.2, 1])
    draws = [Draw(*each, u) for each in cuts for u in (0, random.Random(str(each)).random())]
    draws = [*draws, *(each._replace(uniform=1 - 2**-53) for each in draws[::2])][::stride]
    logits = (torch.randn(len(draws), 100) * 6).round() / 2
    logits[:, ::5] = -math.inf
    assert triton.sample(logits.to(triton.device), draws) == NATIVE.sample(logits, draws)


@pytest.mark.parametrize("width", [2100, pytest.param(151_936, marks=_LARGE)])
def test_a_vocabulary_of_several_tiles_has_the_native_draws_and_logprobs(triton, width):
    cuts = (0, 1, 0), (64, 1, 0), (65, 0.9, 0.01), (0, 0.95, 0)
    draws = [Draw(0, 0, 1, 0, 0), *(Draw(1.3, *each, 0.99) for each in cuts)]
    logits = (torch.randn(len(draws), width) * 16).round() / 8
    logits[:, [70, -1]] = logits.max()
    placed = logits.to(triton.device)
    assert triton.sample(placed, draws) == NATIVE.sample(logits, draws)
    for top in 0, 64, 600:
        assert triton.logprobs(placed[0], 3, top) == NATIVE.logprobs(logits[0], 3, top)


def test_a_nucleus_ends_with_the_token_that_just_completes_it(triton):
    draws = [Draw(1, top_k, 0.5, 0, 0.99) for top_k in (0, 4)]
    assert triton.sample(torch.zeros(2, 8, device=triton.device), draws) == [3, 1]


def test_logits_that_are_not_numbers_still_give_tokens(triton):
    draws = [Draw(0, 0, 1, 0, 0), Draw(1, 0, 1, 0, 0.5), Draw(1, 3, 0.5, 0, 0.5)]
    for value in math.nan, math.inf, -math.inf:
        logits = torch.full((3, 20), value, device=triton.device)
        assert all(0 <= token < 20 for token in triton.sample(logits, draws))


def test_a_replayed_step_runs_none_of_the_pass_unless_its_buffer_has_to_grow(triton, monkeypatch):
    monkeypatch.setattr(program, "_LEAST_BUFFER", 1)
    table, passes = torch.randn(9, 16, device=triton.device), []
    prepared = triton.prepare(lambda ops: passes.append(ops) or ops.embed(table, 1.0), {}, 8)
    for token, blocks, expected in (1, 1, 2), (2, 3, 2), (3, 999, 4), (4, 1, 4):
        batch = Batch(16, decodes=1)
        batch.add([token] * 3, token, range(blocks), 1)
        assert prepared(batch).equal(table[[token] * 3])
        assert len(passes) == expected  # one to run and one to capture


def test_steps_with_prompts_are_captured_the_second_time_and_then_fit_any_lengths(triton):
    spec, table = CacheSpec(1, 32), torch.randn(99, 64, device=triton.device)
    caches, passes = {spec: triton.new_cache(spec, 320, torch.int8)}, []

    def forward(ops):
        q, k, v = ops.embed(table, 1.0).unflatten(1, (4, 16)).split([2, 1, 1], 1)
        return ops.keep_outputs(ops.attention(q, k, v, spec, 0.3).flatten(1))

    prepared = triton.prepare(lambda ops: passes.append(ops) or forward(ops), caches, 48)
    for lengths, expected in ([40], 1), ([1, 33], 3), ([17, 1, 1, 16, 13], 3), ([35], 3), ([9], 4):
        batch = Batch(64)
        for number, length in enumerate(lengths):
            batch.add(range(number, number + length), 0, [number], 1)
        assert prepared(batch).equal(run(triton, forward, batch, caches))
        assert len(passes) == expected


def test_padding_does_not_make_a_prompt_look_like_decodes(triton):
    """Nine sequences are padded to as many as the step has rows."""
    table, steps = torch.randn(9, 16, device=triton.device), []

    def forward(ops):
        steps.append(ops._step)
        return ops.keep_outputs(ops.embed(table, 1.0))

    prepared, batch = triton.prepare(forward, {}, 32), Batch(16)
    for number, length in enumerate([1] * 8 + [16]):
        batch.add([number] * length, 0, [number], 1)
    assert prepared(batch).equal(table) and prepared(batch).equal(table)
    assert steps[-1].extent.padded and steps[-1].has_prompts


@pytest.fixture
def choose(triton):
    selection._triton_fault.cache_clear()
    yield lambda: selection.checked_triton_or_torch(triton.device).name
    selection._triton_fault.cache_clear()


@slow
def test_auto_takes_kernels_that_pass_the_check(choose, caplog):
    assert choose() == "triton" and "NOT USED" not in caplog.text


def test_auto_falls_back_from_kernels_that_are_wrong_or_raise(choose, caplog, monkeypatch):
    monkeypatch.setattr(
        selection, "short_form", lambda _: [c for c in CASES if c.name == "sampling"]
    )
    monkeypatch.setattr(selection, "_IN_BF16", ())
    monkeypatch.setattr(self_check, "is_batch_invariant", lambda _: True)
    for sample, reason in (lambda *_: [0], "wrong in: sampling"), (None, "TypeError"):
        selection._triton_fault.cache_clear()
        monkeypatch.setattr(backend.TritonBackend, "sample", sample)
        assert choose() == "torch"
        assert "TRITON KERNELS ARE NOT USED" in caplog.text and reason in caplog.text


def test_auto_falls_back_without_triton(choose, caplog, monkeypatch):
    monkeypatch.setattr(selection.importlib.util, "find_spec", lambda name: None)
    assert choose() == "torch" and "Triton is not installed" in caplog.text


@pytest.mark.parametrize("check", [replays_rightly, replays_prompts_rightly])
def test_the_check_notices_a_replay_that_does_nothing(triton, monkeypatch, check):
    assert check(triton)
    monkeypatch.setattr(program.Graphs, "capture", lambda graphs, work: lambda: None)
    assert not check(triton)


@slow
def test_the_check_notices_a_tile_that_changes_the_bits(triton, monkeypatch):
    assert is_batch_invariant(triton)
    tile_for = attention.tile_for

    def varying(dtype, width, queries):
        return tile_for(dtype, width, queries)._replace(run=32 if queries > 4 else 64)

    monkeypatch.setattr(attention, "tile_for", varying)
    assert not is_batch_invariant(triton)


@pytest.mark.skipif(not backend.INTERPRETED, reason="only the interpreter is guarded")
def test_these_tests_notice_a_stray_access(triton):
    table, batch = torch.ones(9, 16)[:8], Batch(16)
    batch.add([8], 0, [0], 1)
    with pytest.raises(Exception, match="outside every operand"):
        run(triton, lambda ops: ops.embed(table, 1.0), batch)


@pytest.mark.skipif(not backend.INTERPRETED, reason="only the interpreter is guarded")
def test_these_tests_notice_a_read_that_comes_too_early(triton):
    """A norm reads its weights early, so they cannot be a result."""
    x = torch.ones(1, 16)
    with pytest.raises(Exception, match="races with the kernel before"):
        run(triton, lambda ops: ops.norm(x, ops.add(x, x)[0], None, 1e-6, False), 1)


def test_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", False)
    with pytest.raises(SetupError, match="needs --device cuda, or else TRITON_INTERPRET=1"):
        select_backend("cpu", "triton")
