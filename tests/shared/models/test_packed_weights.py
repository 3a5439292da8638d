"""A packed file is used only if it is whole and holds the checkpoint's present weights."""

import itertools
import json
import mmap
import os
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from baton.shared.errors import SetupError
from baton.shared.models import digests, hashing, packed_file, precision
from baton.shared.models.loader import ModelPlan
from baton.shared.models.packed_file import open_packed, write_packed
from baton.shared.models.packed_index import UnusableFileError
from baton.shared.options import ModelOptions
from tests.released.packed import copy_checkpoint
from tests.support.packed import change_weights, flip_bit, index_offset, load, tensors_in
from tests.support.servers import wait_for


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path, cache):
    return copy_checkpoint("granitemoe", tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch):
    """Gets an entry whenever a checkpoint is hashed."""
    calls = []
    monkeypatch.setattr(digests, "hash_files", lambda f: calls.append(f) or hashing.hash_files(f))
    return calls


def only_file(cache):
    (path,) = cache.glob("*.packed")
    return path


def settle(model):
    """Waits until the files are old enough for their change times to be trusted."""
    wait_for(lambda: all(time.time() - file.stat().st_ctime > 0.15 for file in model.iterdir()))


def test_a_flipped_bit_is_found_in_every_byte_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "CHUNK_BYTES", 128)
    monkeypatch.setattr(hashing, "_READ_BYTES", 32)
    with write_packed(path := tmp_path / "a.packed", Path("/m"), "d") as writer:
        writer.add("w", [torch.tensor([1.5, -2])])
    assert open_packed(path).tensors["w"].tolist() == [1.5, -2]
    for position in range(path.stat().st_size):
        flip_bit(path, position, position % 8)
        with pytest.raises(UnusableFileError):
            open_packed(path)
        flip_bit(path, position, position % 8)


def test_a_flipped_bit_in_any_part_is_logged_and_packed_again(model, cache, caplog):
    load(model)
    path, rng = only_file(cache), random.Random(0)
    whole = path.read_bytes()
    edges = 0, 8, 16, 24, 64, index_offset(whole), len(whole) - 16, len(whole)
    for start, stop in itertools.pairwise(edges):
        caplog.clear()
        flip_bit(path, rng.randrange(start, stop), rng.randrange(8))
        load(model)
        assert path.read_bytes() == whole
        assert f"{path} " in caplog.text and "packed again" in caplog.text


@pytest.mark.parametrize("keep", [0, 10, 100_000, -1])
def test_a_cut_file_is_packed_again(model, cache, keep):
    load(model)
    whole = only_file(cache).read_bytes()
    only_file(cache).write_bytes(whole[:keep])
    load(model)
    assert only_file(cache).read_bytes() == whole


def test_a_whole_file_of_other_weights_under_this_name_is_packed_again(model, cache):
    load(model)
    path = only_file(cache)
    whole = path.read_bytes()
    load(model, dtype="float32")
    next(cache.glob("*float32*.packed")).replace(path)
    load(model)
    assert path.read_bytes() == whole


def test_a_warm_start_neither_packs_nor_hashes_the_checkpoint(model, cache, hashed):
    settle(model)
    digest, before = load(model).digest, only_file(cache).stat()
    assert load(model).digest == digest
    assert len(hashed) == 1
    assert only_file(cache).stat().st_ctime_ns == before.st_ctime_ns


def test_new_weights_with_the_same_path_size_and_mtime_replace_the_old(model, cache):
    settle(model)
    digest, old = load(model).digest, tensors_in(only_file(cache))
    change_weights(model)
    assert load(model).digest != digest
    assert tensors_in(only_file(cache)) != old


def test_new_weights_are_noticed_in_an_image_that_fixes_every_time_and_inode(model, monkeypatch):
    real = Path.stat

    def stat(path, **options):
        found = real(path, **options)
        if path.parent != model:
            return found
        fixed = {"st_mtime_ns": 10**9, "st_ctime_ns": 10**9, "st_ino": 7, "st_atime_ns": 0}
        return SimpleNamespace(st_size=found.st_size, st_mode=found.st_mode, **fixed)

    monkeypatch.setattr(Path, "stat", stat)
    files = sorted(model.iterdir())
    digest, before = load(model).digest, digests.stamp(files)
    change_weights(model)
    assert digests.stamp(files) == before
    assert load(model).digest != digest


def test_a_damaged_record_does_not_change_the_digest(model, cache):
    settle(model)
    digest, (record,) = load(model).digest, cache.glob("*.source")
    flip_bit(record, record.read_bytes().index(digest.encode()))
    assert load(model).digest == digest


def test_a_touched_copied_or_reformatted_checkpoint_keeps_its_digest_and_file(model, cache):
    digest, before = load(model).digest, only_file(cache).stat()
    os.utime(model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(dict(reversed(config.items()))) + "\r\n")
    assert load(model).digest == digest
    assert load(shutil.copytree(model, model.with_name("copy"))).digest == digest
    assert only_file(cache).stat().st_ctime_ns == before.st_ctime_ns
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert load(model).digest != digest


def test_another_group_size_gets_another_file(model, cache, monkeypatch):
    load(model, quantization="w8a8")
    monkeypatch.setattr(precision, "DENSE_GROUP", 32)
    load(model, quantization="w8a8")
    assert len(list(cache.glob("*.packed"))) == 2


def test_a_checkpoint_that_changes_while_it_is_packed_leaves_no_file(model, cache):
    settle(model)
    with pytest.raises(SetupError, match="changed while it was being loaded"):
        ModelPlan(ModelOptions(str(model))).load(check=lambda: change_weights(model))
    assert not [*cache.glob("*.packed"), *cache.glob("*.partial")]


def test_a_disk_without_room_is_reported_before_any_weight_is_packed(model, cache, monkeypatch):
    plan, pieces = ModelPlan(ModelOptions(str(model))), []
    free = plan.weight_bytes - 1
    disk = SimpleNamespace(f_frsize=1, f_blocks=10**9, f_bfree=free, f_bavail=free)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    with pytest.raises(SetupError, match=r"only 0\.0 GB free\. Set BATON_CACHE_DIR"):
        plan.load(check=lambda: pieces.append(1))
    assert not [*pieces, *cache.glob("*.packed"), *cache.glob("*.partial")]
    disk.f_blocks = 0  # The file system does not know its size.
    plan.load()
    assert only_file(cache).stat().st_size > free


def test_packing_removes_what_a_killed_process_left_half_written(model, cache):
    cache.mkdir()
    (left := cache / "0123456789abcdef-bfloat16-tiled.1a2b.partial").write_bytes(bytes(100))
    with write_packed(
        other := cache / "0123456789abcdef-float32-tiled.packed", model, "d"
    ) as writer:
        writer.add("w", [torch.zeros(10_000)])
        load(model)
    assert other.exists() and not left.exists()


def test_a_model_that_is_loaded_keeps_its_file_when_the_checkpoint_changes(model, cache):
    running, path = load(model), only_file(cache)
    change_weights(model)
    assert load(model).digest != running.digest
    assert path.exists() and len(list(cache.glob("*.packed"))) == 2


def test_python_reads_no_page_of_a_packed_file_with_madvise(model, monkeypatch):
    """`mmap.madvise` holds the GIL, so a rank's heartbeat would stop for as long as it read."""
    advice = []

    class Watched(mmap.mmap):
        def madvise(self, option):
            advice.append(option)

    monkeypatch.setattr(packed_file.mmap, "mmap", Watched)
    load(model)
    assert set(advice) == {mmap.MADV_HUGEPAGE}


def test_other_threads_run_while_a_chunk_is_read_and_hashed(monkeypatch):
    """The hash maps a file's pages as it reads them. Only if it lets other threads run can one of
    them ever see a file of which some pages are mapped and others are not."""
    size = 128 << 20
    monkeypatch.setattr(hashing, "CHUNK_BYTES", size)
    process = psutil.Process()

    def is_seen_partly_mapped():
        """The system may give this thread no core for the few milliseconds of one hash."""
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        before, seen = process.memory_info().rss, []
        hasher = threading.Thread(target=hashing.hash_memory, args=(memory,))
        hasher.start()
        while hasher.is_alive():
            seen.append((process.memory_info().rss - before) / size)
            time.sleep(0.001)
        return any(0.1 < share < 0.9 for share in seen)

    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        wait_for(is_seen_partly_mapped, 60)
