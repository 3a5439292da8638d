"""The model that a path stands for."""

import pytest

from baton.shared.errors import SetupError
from baton.shared.models.hub import locate

SHARDS = "a-00001-of-00002.gguf", "a-00002-of-00002.gguf"


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    "suffix", ["", ".gguf"]
)  # The hub's cache has none, and git-annex has one.
def test_shards_are_found_through_any_chain_of_links(tmp_path, suffix):
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(SHARDS):
        make(tmp_path, f"blobs/{number}{suffix}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}{suffix}")
    (tmp_path / SHARDS[1]).symlink_to(f"snapshot/{SHARDS[1]}")
    (tmp_path / "latest").symlink_to(SHARDS[1])
    (tmp_path / "mine.gguf").symlink_to("latest")
    for name in ("snapshot", f"snapshot/{SHARDS[1]}", SHARDS[1], "latest", "mine.gguf"):
        assert locate(str(tmp_path / name)) == tmp_path / "snapshot" / SHARDS[0]


def test_shards_may_be_named_in_capitals(tmp_path):
    make(tmp_path, *map(str.upper, SHARDS))
    assert locate(str(tmp_path)) == tmp_path / SHARDS[0].upper()


def test_a_folder_stands_for_the_one_variant_in_its_sub_folders(tmp_path):
    make(tmp_path, "README.md", "other/b.gguf", *(f"Q8_0/{name}" for name in SHARDS))
    assert locate(str(tmp_path)) == tmp_path / "Q8_0" / SHARDS[0]
    make(tmp_path, "Q4_0/a.gguf")
    with pytest.raises(SetupError, match=f"Name one file: Q4_0/a.gguf, Q8_0/{SHARDS[0]}"):
        locate(str(tmp_path))


def test_a_gguf_file_never_stands_in_for_a_damaged_checkpoint(tmp_path):
    make(tmp_path, "a.gguf", "imatrix.bin")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.safetensors"}}')
    assert locate(str(tmp_path)) == tmp_path / "a.gguf"
    make(tmp_path, "a.safetensors")
    (tmp_path / "config.json").write_text("{,}")
    assert locate(str(tmp_path)) == tmp_path


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("~nobody-at-all/a.gguf", "does not exist"),
        ("a" * 300 + ".gguf", "File name too long"),
        ("https://127.0.0.1/a/b/resolve/main/a.gguf", "as OWNER/NAME:VARIANT"),
        ("hf.co/a/b:Q4_K_M", "as OWNER/NAME:VARIANT"),
    ],
    ids=["user", "long", "address", "ollama"],
)
def test_a_name_that_can_be_no_model_is_explained(name, cause):
    with pytest.raises(SetupError, match=cause):
        locate(name)
