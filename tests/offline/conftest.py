import pytest

from tests.support.engines import LocalLLM


@pytest.fixture(scope="module")
def llm(tiny):
    with LocalLLM(tiny, max_model_len=400) as llm:
        yield llm
