import pytest

from baton.shared.torch_threads import limited_torch_threads


@pytest.fixture
def native(native):
    """The reference runs many small torch operations. With a team of threads, each of them would
    wait for a core that another test process is using."""
    with limited_torch_threads(1):
        yield native
