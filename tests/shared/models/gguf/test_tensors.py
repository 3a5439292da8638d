"""The weights that Baton reads from a GGUF file, against the gguf package's dequantiser."""

import gguf
import numpy as np
import pytest
import torch

from baton.shared.errors import SetupError
from baton.shared.models.checkpoint import Checkpoint
from baton.shared.models.gguf import tensors
from baton.shared.models.gguf.blocks import BLOCK_TYPES
from baton.shared.models.lazy_tensor import rows_of
from baton.shared.models.stored_tensor import StoredTensor
from tests.support.gguf_files import TinyModel, Type, random_blocks, write_file

CODED = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "NVFP4",
]
OTHERS = [
    "Q2_K",
    "Q3_K",
    "IQ1_S",
    "IQ1_M",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
    "TQ1_0",
    "TQ2_0",
]
ROWS, WIDTH = 96, 768


def random_matrix(folder, dtype, **fields):
    """Returns a matrix of random bytes, and its weights according to the gguf package."""
    blocks = ROWS * WIDTH // gguf.GGML_QUANT_SIZES[Type[dtype]][0]
    data = random_blocks(dtype, blocks).reshape(ROWS, -1)
    (folder / "file").write_bytes(bytes(32) + data.tobytes())
    stored = StoredTensor("file", "matrix", (ROWS, WIDTH), dtype, offset=32, **fields)
    expected = torch.from_numpy(gguf.dequantize(data, Type[dtype]).astype(np.float32))
    return tensors.lazy_tensor(folder / "file", stored), expected


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16", *CODED, *OTHERS])
def test_weights_equal_those_of_the_gguf_package(tmp_path, dtype):
    matrix, expected = random_matrix(tmp_path, dtype)
    assert torch.equal(matrix.read().float(), expected)
    assert torch.equal(rows_of(matrix, range(5, 6)).read().float(), expected[5:6])
    assert (matrix.encoding is None) == (dtype in OTHERS)


@pytest.mark.parametrize("dtype", CODED)
def test_codes_take_little_more_room_than_in_the_file(dtype):
    values, size = gguf.GGML_QUANT_SIZES[Type[dtype]]
    assert BLOCK_TYPES[dtype].encoding.row_bytes(WIDTH) <= 1.03 * size * WIDTH / values


@pytest.mark.parametrize("dtype", ["F16", "Q4_K", "Q3_K"])
@pytest.mark.parametrize("rows", [range(ROWS), range(32, 64), range(7, 41), range(95, 96)])
def test_the_pairs_of_rotated_rows_are_taken_apart(tmp_path, dtype, rows):
    matrix, in_file = random_matrix(tmp_path, dtype, paired_rows=32)
    expected = torch.cat([half for head in in_file.split(32) for half in (head[::2], head[1::2])])
    assert torch.equal(rows_of(matrix, rows).read().float(), expected[rows.start : rows.stop])


@pytest.mark.parametrize("dtype", ["BF16", "Q6_K", "Q2_K"])
def test_only_the_rows_that_are_asked_for_are_read(tmp_path, dtype):
    matrix, expected = random_matrix(tmp_path, dtype)
    data = (tmp_path / "file").read_bytes()
    (tmp_path / "file").write_bytes(data[: len(data) // 2])
    part = rows_of(rows_of(matrix, range(10, 90)), range(5, 20))
    assert torch.equal(part.read().float(), expected[15:30])
    with pytest.raises(SetupError, match="cut short"):
        matrix.read()


@pytest.mark.parametrize("dtype", ["NVFP4", "Q8_0", "F16"])
def test_a_matrix_and_each_expert_get_their_scale_from_any_shard(tmp_path, caplog, dtype):
    metadata = TinyModel.of("mixtral", num_hidden_layers=1).metadata
    data = random_blocks(dtype, 6 * 64 // gguf.GGML_QUANT_SIZES[Type[dtype]][0]).reshape(6, -1)
    stored = {
        "blk.0.attn_v.weight": (dtype, data),
        "blk.0.ffn_gate_up_exps.weight": (dtype, data.reshape(3, 2, -1)),
        "blk.0.attn_v.scale": np.float32([0.25]),
        "blk.0.attn_v.input_scale": np.float32([7]),
        "blk.0.ffn_gate_up_exps.scale": np.float32([2, 4, 0.5]),
    }
    checkpoint = Checkpoint(write_file(tmp_path / "a.gguf", metadata, stored, split_max_tensors=2))
    plain = torch.from_numpy(gguf.dequantize(data, Type[dtype]).astype(np.float32))
    for name, expected in (
        ("self_attn.v_proj", plain * 0.25),
        ("mlp.experts.0.up_proj", plain[1:2] * 2),
        ("mlp.experts.2.gate_proj", plain[4:5] * 0.5),
    ):
        matrix = checkpoint.tensor(f"model.layers.0.{name}.weight", *expected.shape)
        assert torch.equal(matrix.read(), expected)
        assert bool(matrix.encoding) == (dtype == "NVFP4")
    assert (f"Scaled {dtype} has no kernel" in caplog.text) == (dtype != "NVFP4")
