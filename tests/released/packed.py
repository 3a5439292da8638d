"""Two very small checkpoints, with the packed weights that the release made of them."""

import os
import shutil

import xxhash

from tests.released.surface import DATA

FAMILIES = "granitemoe", "deepseek_v32"
PRECISIONS = {"bfloat16": [], "bfloat16-w8a8": ["--quantization", "w8a8"]}
MODIFIED_NS = 1_700_000_000 * 10**9
PROMPT = list(range(40, 80))  # It spans several blocks, and is longer than V3.2's `index_topk`.


def copy_checkpoint(family, folder):
    """A packed file is stamped with its checkpoint's file times, which git does not keep."""
    folder.mkdir()
    stored = DATA / family
    for file in (stored / "config.json", stored / "model.safetensors", DATA / "tokenizer.json"):
        shutil.copyfile(file, folder / file.name)
        os.utime(folder / file.name, ns=(MODIFIED_NS, MODIFIED_NS))
    return folder


def packed_name(checkpoint, tensors, precision):
    """Returns the name that the release gives the packed file of a checkpoint in this folder."""
    origin = xxhash.xxh3_64_hexdigest(repr((str(checkpoint.resolve()), tensors)).encode())
    return f"{origin}-{precision}-tiled.packed"


def serve(servers, checkpoint, precision, env):
    """The portable kernels give the same bits on every x86 processor."""
    flags = "--kernels", "portable", "--threads", 1, "--max-model-len", 64
    return servers.start("serve", checkpoint, *flags, *PRECISIONS[precision], env=env)


async def answers(server):
    found = {}
    for name, fields in (("greedy", {}), ("sampled", {"temperature": 1, "top_p": 0.9, "seed": 1})):
        (choice,) = await server.choices(PROMPT, max_tokens=12, **fields)
        logprobs = choice["logprobs"]["token_logprobs"]
        found[name] = {"tokens": choice["token_ids"], "logprobs": logprobs}
    return found
