"""Writes `data/` from the Baton that is installed. Run it only on a release.

Usage: python -m tests.released.record
"""

import asyncio
import json
import os
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.released import packed, surface
from tests.released.surface import DATA
from tests.support import tiny
from tests.support.servers import Servers, run_baton

SMALL = {"vocab_size": 256, "torch_dtype": "bfloat16", "num_experts_per_tok": 2}
SIZES = {
    "granitemoe": {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
    },
    "deepseek_v32": {
        "hidden_size": 32,
        "index_n_heads": 4,
        "index_topk": 16,
        "intermediate_size": 128,  # A dense matrix has two int8 groups in this width,
        "kv_lora_rank": 128,  # and a stack of per-head matrices has one.
        "moe_intermediate_size": 16,
        "n_group": 2,
        "n_routed_experts": 4,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "num_nextn_predict_layers": 0,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "topk_group": 1,
        "v_head_dim": 16,
    },
}


def write(name, value):
    (DATA / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def record_surface(servers, scratch):
    model = tiny.make_tiny("granitemoe", scratch / "tiny")
    deployment = surface.Deployment(servers, model)
    write("flags", surface.flags())
    write("replies", surface.replies(deployment, "router"))
    write("router_replies", surface.router_replies(deployment))
    write("handoff_replies", surface.handoff_replies(deployment))
    write("metrics", surface.metrics(deployment))
    write("bench_serve", surface.bench_result(deployment, scratch) | {"date": "20000101-000000"})
    flags = "--input-len 8 --output-len 4 --num-prompts 2 --request-rates 40 --chunk-sizes 64"
    flags += " --decode-shares 0.5 --goodput ttft:600000 --result-filename split.json"
    run_baton("bench", "split", model.name, *flags.split(), cwd=scratch, check=True)
    write("bench_split", json.loads((scratch / "split.json").read_text()))


def write_checkpoints():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(DATA / "tokenizer.json"), pretty=False)
    for family in packed.FAMILIES:
        config = tiny.CONFIGS[family] | SMALL | SIZES[family]
        (DATA / family).mkdir(exist_ok=True)
        write(f"{family}/config", config)
        tensors = {name: t.bfloat16() for name, t in tiny.random_tensors(config, 0).items()}
        save_file(tensors, DATA / family / "model.safetensors")


def record_packed(servers, scratch, family):
    checkpoint = packed.copy_checkpoint(family, scratch / family)
    for precision in packed.PRECISIONS:
        cache = scratch / f"{family}-{precision}"
        env = os.environ | {"BATON_CACHE_DIR": str(cache)}
        answers = asyncio.run(packed.answers(packed.serve(servers, checkpoint, precision, env)))
        (file,) = cache.glob("*.packed")
        contents = file.read_bytes()
        index = json.loads(contents[int.from_bytes(contents[16:24], "little") :])
        tensors = [name for name in index["tensors"] if not name.endswith(":scales")]
        assert file.name == packed.packed_name(checkpoint, tensors, precision), file.name
        shutil.copyfile(file, DATA / family / f"{precision}.packed")
        write(f"{family}/{precision}", {"tensors": tensors, "answers": answers})


def main():
    with tempfile.TemporaryDirectory() as folder, Servers(scratch := Path(folder)) as servers:
        os.environ["BATON_CACHE_DIR"] = folder
        write_checkpoints()
        for family in packed.FAMILIES:
            record_packed(servers, scratch, family)
        record_surface(servers, scratch)


if __name__ == "__main__":
    main()
