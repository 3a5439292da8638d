"""These tests run the Triton kernels on a GPU if there is one, and otherwise in the interpreter."""

import pytest
import torch

from baton.shared.ops.selection import select_backend


@pytest.fixture(scope="session")
def on_triton():
    """The settings that choose the back end."""
    return {"device": "cuda" if torch.cuda.is_available() else "cpu", "kernels": "triton"}


@pytest.fixture
def triton(on_triton):
    torch.manual_seed(0)
    return select_backend(**on_triton)
