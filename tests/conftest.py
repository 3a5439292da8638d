import functools
import os
import shutil

import pytest
import torch

from baton.shared.models.packed_cache import cached_files
from tests.support import forkserver
from tests.support.kernels import native  # noqa: F401 (a fixture)
from tests.support.namespaces import two_hosts  # noqa: F401 (a fixture)
from tests.support.servers import Servers
from tests.support.tiny import make_tiny

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which torch may do for it.


@pytest.fixture(scope="session", autouse=True)
def packed_weights(tmp_path_factory):
    """Keeps the tests' packed weights out of the user's cache, and removes them."""
    folder = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATON_CACHE_DIR", str(folder))
        patch.delenv("VLLM_API_KEY", raising=False)
        patch.delenv("BATON_ADMIN_KEY", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Hundreds of processes start.
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", autouse=True)
def pruned_cache(packed_weights):
    """After each file of tests, removes the packed weights that nothing is using."""
    yield
    for file in cached_files(packed_weights):
        file.remove()


@pytest.fixture(scope="session", autouse=True)
def quick_starts(packed_weights):
    with forkserver.running():
        yield


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    @functools.cache
    def make(arch, seed=0, smooth=False, **changes):
        """In a `smooth` model a token uses every expert. Random experts are nearly tied, so in any
        other the least rounding reroutes tokens, which drowns the error that a test looks for."""
        if smooth:
            changes |= {"num_experts_per_tok": 16, "top_k_experts": 16, "n_group": 1}
            changes |= {"topk_group": 1}
        return str(make_tiny(arch, tmp_path_factory.mktemp(arch), seed, **changes))

    return make


@pytest.fixture(scope="session")
def tiny(tiny_of):
    return tiny_of("granitemoe")


@pytest.fixture(scope="session")
def tiny_fleet(tmp_path_factory, tiny):
    """A `baton up` with default flags, for every test that leaves it as it was."""
    with Servers(tmp_path_factory.mktemp("fleet")) as group:
        yield group.start("up", tiny)


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as group:
        yield group


@pytest.fixture(scope="module")
def module_servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as group:
        yield group
