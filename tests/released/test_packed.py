import os
import shutil

import pytest

from tests.released import packed
from tests.released.surface import DATA, recorded
from tests.support.packed import tensors_in


@pytest.mark.parametrize("precision", packed.PRECISIONS)
@pytest.mark.parametrize("family", packed.FAMILIES)
async def test_the_releases_packed_file_is_replaced_by_the_same_bytes_with_a_checksum(
    servers, tmp_path, family, precision
):
    released = recorded(f"{family}/{precision}")
    checkpoint = packed.copy_checkpoint(family, tmp_path / "model")
    (cache := tmp_path / "baton").mkdir()
    file = cache / packed.packed_name(checkpoint, released["tensors"], precision)
    shutil.copyfile(DATA / family / f"{precision}.packed", file)
    # The precisions take turns with the two variables that name the cache's folder.
    variables = {"BATON_CACHE_DIR": str(cache)}
    if precision == "bfloat16":
        variables = {"BATON_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}

    server = packed.serve(servers, checkpoint, precision, os.environ | variables)

    for name, answer in (await packed.answers(server)).items():
        assert answer["tokens"] == released["answers"][name]["tokens"]
        # The release had another version of the arithmetic, with other orders of summation.
        assert answer["logprobs"] == pytest.approx(released["answers"][name]["logprobs"], abs=1e-3)
    (migrated,) = cache.glob("*.packed")
    assert str(migrated) in server.log
    assert not file.exists()
    assert tensors_in(migrated) == tensors_in(DATA / family / f"{precision}.packed")
