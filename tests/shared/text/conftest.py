import pytest

from baton.shared.text.tokenizer import Tokenizer
from tests.support.vocabularies import KINDS, save_tokenizer


@pytest.fixture(scope="session", params=KINDS)
def any_tokenizer(request, tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param))


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))
