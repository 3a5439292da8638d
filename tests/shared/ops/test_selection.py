import pytest

from baton.shared.errors import SetupError
from baton.shared.ops.native import library
from baton.shared.ops.selection import select_backend


def test_kernels_that_this_processor_runs_but_that_were_not_built_are_named(monkeypatch, caplog):
    best, *others = library.usable_instruction_sets()
    if not others:
        pytest.skip("this processor runs only the portable kernels")
    built = library._open
    monkeypatch.setattr(library, "_open", lambda name: None if name == best else built(name))
    assert select_backend("cpu", "auto").name == others[0]
    assert best.upper() in caplog.text and "NOT BUILT" in caplog.text
    with pytest.raises(SetupError, match=f"--kernels {best} was not built"):
        select_backend("cpu", best)
