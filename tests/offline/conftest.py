import pytest

from tests.support.engines import LocalLLM


@pytest.fixture(scope="module")
def llm(tiny):
    """The seed keeps an answer with default parameters from ending early by chance."""
    with LocalLLM(tiny, max_model_len=400, seed=0) as llm:
        yield llm
