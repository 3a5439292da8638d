"""Variants of a GGUF repository on the hub."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from baton.shared.models.gguf import files
from baton.shared.text.tokenizer import Tokenizer
from tests.support.gguf_files import VOCABULARY, TinyModel, write_file
from tests.support.hub import local_hub

VECTOR = np.ones(32, np.float32)
NAMES = [
    "M-Q4_K.gguf",
    "M-Q4_K_M.gguf",
    "M-IQ4_XS.gguf",
    "M.bf16.gguf",
    "M-f16.gguf",
    "mmproj-F16.gguf",
    "imatrix_M.gguf",
    "M-Q5_K_M-imatrix.gguf",
    "M-Q6_K_XL.gguf",
    "M-UD-Q6_K_XL.gguf",
    "M-UD-Q2_K_XL.gguf",
    "Q8_0/M[1]-00001-of-00002.gguf",
    "Q8_0/M[1]-00002-of-00002.gguf",
]
# For a name after a question mark, this needs no weights and prints the whole path.
LOCATE = """
import json, sys
from baton.shared.errors import SetupError
from baton.shared.models.hub import locate
for model in sys.argv[1:]:
    try:
        found = locate(model.removeprefix("?"), weights=False)
        print(json.dumps(str(found) if model.startswith("?") else locate(model).name))
    except SetupError as error:
        print(json.dumps(str(error)))
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("Q4_K", ["M-Q4_K.gguf"]),
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("F16", ["M-f16.gguf"]),
        ("BF16", ["M.bf16.gguf"]),
        ("Q6_K_XL", ["M-Q6_K_XL.gguf"]),
        ("ud-q6_k_xl", ["M-UD-Q6_K_XL.gguf"]),
        ("Q2_K_XL", ["M-UD-Q2_K_XL.gguf"]),
        ("Q5_K_M-imatrix", ["M-Q5_K_M-imatrix.gguf"]),
        ("M-IQ4_XS.gguf", ["M-IQ4_XS.gguf"]),
        ("Q8_0", ["Q8_0/M[1]-00001-of-00002.gguf"]),
        ("Q4_XS", []),
        ("K_M", []),
        ("Q6_K", []),
    ],
)
def test_a_variant_is_matched_whole(variant, expected):
    assert files.matching(files.models_among(NAMES), variant) == expected


def test_only_its_files_name_finds_a_drafter():
    names = ["M-Q4_0.gguf", "MTP/mtp-M-Q8_0.gguf"]
    assert files.drafters_named(names, "mtp-M-Q8_0.gguf") == names[1:]
    assert files.drafters_named(names, "Q8_0") == files.drafters_named(names, names[0]) == []


@pytest.mark.parametrize(
    ("others", "variant", "expected"),
    [
        (["mtp-M-Q4_0.gguf", "eagle3-M-Q4_0.gguf"], "Q4_0", "M-Q4_0.gguf"),
        (["M-Q4_0-00001-of-00002.gguf"], "Q4_0", "M-Q4_0.gguf"),
        (
            ["M-Q4_0-00001-of-00002.gguf"],
            "M-Q4_0-00001-of-00002.gguf",
            "M-Q4_0-00001-of-00002.gguf",
        ),
        (["old/M-Q4_0.gguf"], "M-Q4_0.gguf", "M-Q4_0.gguf"),
        (["old/M-Q4_0.gguf"], "old/M-Q4_0.gguf", "old/M-Q4_0.gguf"),
    ],
)
def test_a_model_can_be_named_among_files_of_its_variant(others, variant, expected):
    assert files.matching(files.models_among(["M-Q4_0.gguf", *others]), variant) == [expected]


def test_only_the_named_variant_is_downloaded_and_then_found_offline(tmp_path):
    def located(*models, offline="0"):
        env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": offline, "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", LOCATE, *models]
        done = subprocess.run(command, env=env, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    def contents(changes=None, tensors=None, **splitting):
        """Returns the bytes of each shard of a model with two tensors, and any further ones."""
        two = {"output_norm.weight": VECTOR, "token_embd.weight": VECTOR} | (tensors or {})
        first = write_file(tmp_path / "a.gguf", metadata | (changes or {}), two, **splitting)
        return [file.read_bytes() for file in files.shards(first)]

    def split(shards):
        return dict(zip(NAMES[-2:], shards, strict=True))

    metadata = TinyModel.of("llama", num_hidden_layers=1).metadata
    (whole,), large = contents(), {"output.weight": np.ones(1 << 20, np.float32)}
    unsupported = {
        "the architecture gemma3 is not": contents({"general.architecture": "gemma3"}),
        "'poro-chat' is not": contents({"tokenizer.ggml.pre": "poro-chat"}),
        "softcapping = 30.0 is not": contents({"llama.final_logit_softcapping": 30.0}),
        "attn_q.bias is not": contents({}, {"blk.0.attn_q.bias": VECTOR}, split_max_tensors=2),
        "unsupported type I8": contents({}, {"output.weight": np.int8(VECTOR)}),
    }
    repositories = {
        "a/many": dict.fromkeys(NAMES, whole) | split(contents(split_max_tensors=1)),
        "a/one": {"M-Q4_0.gguf": whole, "README.md": "", "imatrix.bin": ""},
        "a/large": {"M-Q4_0.gguf": contents({"general.architecture": "gemma3"}, large)[0]},
    }
    repositories["a/many"]["config.json"] = "{}"
    for number, shards in enumerate(unsupported.values()):
        repositories[f"b/{number}"] = split(shards) if shards[1:] else {"M-Q8_0.gguf": shards[0]}
    good = "a/many:q4_k", "a/many:Q8_0", "a/one"
    expected = ["M-Q4_K.gguf", "M[1]-00001-of-00002.gguf", "M-Q4_0.gguf"]
    bad = [f"b/{number}:Q8_0" for number in range(len(unsupported))]
    with local_hub(repositories) as address:
        header, unknown, unnamed, *found = located(
            "?a/large:Q4_0", "a/many:Q3_K", "a/many", *good, *bad
        )
    assert found[:3] == expected
    assert all(cause in error for cause, error in zip(unsupported, found[3:], strict=True)), found
    assert Path(header).stat().st_size < 1 << 20
    assert Tokenizer(Path(header)).size == VOCABULARY
    variants = "IQ4_XS, Q4_K, Q4_K_M, Q5_K_M-imatrix, Q6_K_XL, UD-Q2_K_XL, UD-Q6_K_XL, f16, bf16"
    assert "has no variant Q3_K" in unknown and unknown.endswith(f"{variants}, Q8_0.")
    assert "has several variants" in unnamed
    cached = {file.name for file in tmp_path.glob("hub/*/snapshots/**/*.gguf")}
    assert cached == {*expected, "M[1]-00002-of-00002.gguf"}

    assert located(*good, "?a/large:Q4_0") == [*expected, header]  # The hub has gone.
    shutil.rmtree(tmp_path / "hub/models--a--many/.baton")  # as if another program had downloaded
    *found, absent = located(*good, "a/many:Q4_K_M", offline="1")
    assert found == expected
    assert "could not be downloaded" in absent
