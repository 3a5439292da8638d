import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.hub import local_hub

LOCATE = """
import sys
from baton.shared.models.hub import locate
for model in sys.argv[2:]:
    print(locate(model, weights=sys.argv[1] == "weights"))
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def index(*shards):
    return json.dumps({"weight_map": {f"tensor{n}": shard for n, shard in enumerate(shards)}})


def files(names):
    return dict.fromkeys(names.split(), "{}")


USUAL = files("config.json tokenizer_config.json tokenizer.json")
# For each repository: its description, its weights, and what is not needed.
REPOSITORIES = {
    "a/stale-index": (
        USUAL
        | files("chat_template.jinja additional_chat_templates/tool_use.jinja")
        | {"model.safetensors.index.json": index("model-1.safetensors")},
        files("model.safetensors"),
        files("model-1.safetensors pytorch_model.bin merges.txt onnx/config.json modeling.py"),
    ),
    "a/bin-shards": (
        files("config.json tokenizer_config.json tokenizer.model")
        | {"pytorch_model.bin.index.json": index("part[1].bin", "part[2].bin")},
        files("part[1].bin part[2].bin"),
        files("training_args.bin original/tokenizer.model"),
    ),
    "a/multimodal": (
        USUAL
        | {
            "model.safetensors.index.json": json.dumps(
                {
                    "weight_map": {
                        "lm_head.weight": "1.safetensors",
                        "vision_tower.a": "2.safetensors",
                    }
                }
            )
        },
        files("1.safetensors"),
        files("2.safetensors"),
    ),
    "a/merges": (
        files("config.json tokenizer_config.json vocab.json merges.txt"),
        files("pytorch_model.bin"),
        files("requirements.txt"),
    ),
    "a/msmodelslim": (
        USUAL
        | files("quant_model_description.json")
        | {
            "quant_model_weight_w8a8.safetensors.index.json": index(
                "quant_model_weight_w8a8.safetensors", "mtp_float-1.safetensors"
            ),
            "model.safetensors.index.json": index("model-1.safetensors"),
        },
        files("quant_model_weight_w8a8.safetensors mtp_float-1.safetensors"),
        files("model-1.safetensors"),
    ),
}


def test_exactly_the_needed_files_are_downloaded_and_then_found_offline(tmp_path):
    def located(what, **variables):
        env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"} | variables
        command = [sys.executable, "-c", LOCATE, what, *REPOSITORIES]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [
            {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}
            for folder in done.stdout.splitlines()
        ]

    parts = REPOSITORIES.values()
    with local_hub({name: a | b | c for name, (a, b, c) in REPOSITORIES.items()}) as address:
        assert located("description") == [set(description) for description, _, _ in parts]
        needed = [set(description | weights) for description, weights, _ in parts]
        assert located("weights") == needed
        assert located("weights", HF_HUB_OFFLINE="1") == needed
