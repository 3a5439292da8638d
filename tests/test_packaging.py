"""Baton installs from each kind of source and then runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.servers import BATON, CHAT

ROOT = Path(__file__).parents[1]
SOURCES = (
    "csrc decode prefill router shared src LICENSE MANIFEST.in README.md pyproject.toml setup.py"
)


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CXXFLAGS", "-O0")  # The optimiser would take most of the time.
    monkeypatch.setenv("BATON_BUILD_KERNELS", "portable")  # scripts/setup.sh has built the others.
    folder = tmp_path / "checkout"
    leftovers = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    folder.mkdir()
    for path in map(ROOT.joinpath, SOURCES.split()):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, symlinks=True, ignore=leftovers)
        else:
            shutil.copy(path, folder)
    return folder


def install(source, site, **environment):
    flags = "-v", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
    command = sys.executable, "-m", "pip", "install", *flags, "--target", site, source
    return run(*command, env=os.environ | environment)


async def serve_from(servers, site, checkout, model):
    """Returns the launch's log."""
    shutil.rmtree(checkout)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "baton",
        "bin",
    }
    outside = {"env": os.environ | {"PYTHONPATH": str(site)}, "cwd": site.parent}
    where = run(BATON[0], "-c", "import baton.shared as s; print(s.__file__)", **outside)
    assert where.startswith(str(site))
    fleet = servers.start("up", model, program=[str(site / "bin" / "baton")], **outside)
    assert len((await fleet.choices([5, 6, 7]))[0]["token_ids"]) == 16
    assert await fleet.metric("baton:kv_received_tokens_total") == 2
    async with fleet.open("/page/main.js") as reply:
        assert reply.status == 200
    return fleet.log


def dependencies(requirements):
    """The installed distributions that pip would bring for `requirements`, by name."""
    found, pending = {}, [(Requirement(each), ()) for each in requirements]
    while pending:
        requirement, extras = pending.pop()
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        distribution = metadata.distribution(requirement.name)
        if distribution.name not in found or requirement.extras:
            found[distribution.name] = distribution
            pending += [(Requirement(r), requirement.extras) for r in distribution.requires or ()]
    return found


def environment_without_extras(folder):
    """Makes a virtual environment with Baton's declared dependencies alone, and returns its Python.
    They are links to the installed ones, so that nothing is downloaded."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for distribution in dependencies(declared).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return folder / "bin" / "python"


@pytest.mark.slow
async def test_a_wheel_built_from_the_sdist_runs_without_the_dev_extra(
    servers, checkout, tmp_path, tiny, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "build", "--no-isolation", checkout)
    python, (wheel,) = environment_without_extras(tmp_path / "env"), checkout.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    shutil.rmtree(checkout)
    assert subprocess.run([python, "-c", "import pytest"], capture_output=True).returncode

    baton = python.with_name("baton")
    fleet = servers.start("up", tiny, program=[str(baton)])
    body = {"messages": [{"role": "user", "content": "Hi"}], "guided_choice": ["yes"]}
    assert (await fleet.ok(CHAT, body))["choices"][0]["message"]["content"] == "yes"
    assert await fleet.metric("baton:kv_received_tokens_total") > 0
    assert "torch kernels" not in fleet.log
    async with fleet.open("/page/main.js") as reply:
        assert reply.status == 200
    load = "--num-prompts", 2, "--random-input-len", 8, "--random-output-len", 2, "--plot"
    run(baton, "bench", "serve", "--port", fleet.port, *load)
    run(python, "-c", f"import baton; baton.LLM({tiny!r}).generate('a')")


@pytest.mark.exhaustive  # It compiles the kernels once more.
async def test_a_git_url(servers, checkout, tmp_path, tiny):
    git = "git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *words)
    install(f"git+{checkout.as_uri()}", tmp_path / "site")
    assert "torch kernels" not in await serve_from(servers, tmp_path / "site", checkout, tiny)


@pytest.mark.slow
async def test_the_sdist_without_a_compiler_falls_back_loudly(servers, checkout, tmp_path, tiny):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", checkout)
    sdist = next(checkout.glob("dist/*.tar.gz"))
    assert "NOT BUILT" in install(sdist, tmp_path / "site", CC="absent", CXX="absent")
    assert "NATIVE KERNELS ARE NOT BUILT" in await serve_from(
        servers, tmp_path / "site", checkout, tiny
    )
