"""`baton cache`."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from baton.cli.main import build_parser
from tests.released.packed import copy_checkpoint
from tests.released.surface import DATA
from tests.support.packed import change_weights, load

DAY = 24 * 60 * 60


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(capsys):
    def run(*words):
        given = build_parser().parse_args(["cache", *words])
        given.run(given)
        return capsys.readouterr().out

    return run


@pytest.fixture
def files(tmp_path, cache):
    """A packed file in each state. The one called `busy` is orphaned, but a model is using it."""
    found, models = {}, {}
    for number, name in enumerate(["current", "old", "stale", "orphaned", "busy"], 1):
        folder = copy_checkpoint("granitemoe", tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": number / 1e5}))
        models = {name: load(folder)}
        (found[name],) = set(cache.glob("*.packed")) - set(found.values())
    change_weights(tmp_path / "stale")
    shutil.rmtree(tmp_path / "orphaned")
    shutil.rmtree(tmp_path / "busy")
    os.utime(found["old"].with_suffix(".used"), (0, time.time() - 40 * DAY))
    found["released"] = cache / "0123456789abcdef-bfloat16-tiled.packed"
    shutil.copyfile(DATA / "granitemoe" / "bfloat16.packed", found["released"])
    yield found
    assert "busy" in models


def test_the_list_gives_each_files_state_and_checkpoint(files, run, tmp_path):
    _, *rows, total = run().splitlines()
    endings = {row.split()[0]: row.split()[5:] for row in rows}
    assert endings == {
        files["current"].name: ["current", str(tmp_path / "current")],
        files["old"].name: ["current", str(tmp_path / "old")],
        files["stale"].name: ["stale", str(tmp_path / "stale")],
        files["orphaned"].name: ["orphaned", str(tmp_path / "orphaned")],
        files["busy"].name: ["orphaned,", "in", "use", str(tmp_path / "busy")],
        files["released"].name: ["stale", "unknown"],
    }
    assert total.startswith("6 files")


@pytest.mark.parametrize(
    ("flags", "removed"),
    [
        ("", "stale released orphaned"),
        ("--stale", "stale released"),
        ("--orphaned --older-than 30", "orphaned old"),
        ("--older-than 50", ""),
        ("--all", "current old stale released orphaned"),
        ("--all --dry-run", ""),
    ],
)
def test_pruning_removes_what_is_selected_and_not_in_use(files, run, flags, removed):
    run("prune", *flags.split())
    assert {name for name, file in files.items() if not file.exists()} == set(removed.split())


def test_pruning_everything_leaves_only_what_is_not_batons(cache, run, tmp_path):
    load(copy_checkpoint("granitemoe", tmp_path / "model"))
    for name in ("0123456789abcdef.digest", "0123456789abcdef-x.1a2b.partial", "poetry.lock"):
        (cache / name).write_text("x")
    assert "Removed 2 files" in run("prune", "--all")
    assert os.listdir(cache) == ["poetry.lock"]


def test_the_command_loads_no_torch_and_needs_no_folder(cache):
    code = "import sys; from baton.cli.main import main; main(['cache']); main(['cache', 'prune'])"
    code += "; assert not {'torch', 'transformers'} & set(sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"0 files (0.00 GB) in {cache}\nRemoved 0 files (0.00 GB)\n"
