import os
import shutil

import pytest

from tests.released import packed
from tests.released.surface import DATA, recorded


@pytest.mark.parametrize("precision", packed.PRECISIONS)
@pytest.mark.parametrize("family", packed.FAMILIES)
async def test_the_releases_packed_weights_are_used_and_give_its_bits(
    servers, tmp_path, family, precision
):
    released = recorded(f"{family}/{precision}")
    checkpoint = packed.copy_checkpoint(family, tmp_path / "model")
    (cache := tmp_path / "baton").mkdir()
    file = cache / packed.packed_name(checkpoint, released["tensors"], precision)
    shutil.copyfile(DATA / family / f"{precision}.packed", file)
    before = file.stat()
    # The precisions take turns with the two variables that name the cache's folder.
    variables = {"BATON_CACHE_DIR": str(cache)}
    if precision == "bfloat16":
        variables = {"BATON_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}

    server = packed.serve(servers, checkpoint, precision, os.environ | variables)

    assert await packed.answers(server) == released["answers"]
    assert str(file) in server.log
    assert list(cache.glob("*.packed")) == [file]
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
