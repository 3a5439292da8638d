"""A trainer's loop against a running server: roll out, load new weights, and score.

Usage: python -m benchmarks.rollout URL CHECKPOINT...

Each checkpoint stands for what a training step has saved. It needs only NumPy.
"""

import argparse
import base64
import io
import json
import os
import time
import urllib.request
from typing import Any

import numpy as np

Json = dict[str, Any]
PROMPTS = ["The capital of France is", "To sort a list in Python,"]
SAMPLES = 4


def post(url: str, body: Json) -> Json:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("BATON_ADMIN_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return dict(json.load(reply))


def complete(url: str, **fields: Any) -> list[Json]:
    shown = {"logprobs": 0, "return_token_ids": True, "return_routed_experts": True}
    return list(post(f"{url}/v1/completions", fields | shown)["choices"])


def experts(choice: Json) -> Any:
    """[tokens - 1, layers, chosen], with each token's experts in a layer sorted by number."""
    return np.sort(np.load(io.BytesIO(base64.b64decode(choice["routed_experts"]))))


def score(url: str, rollouts: list[Json]) -> Json:
    """Compares what the weights in use make of the rollouts with how those were sampled."""
    texts = [each["prompt_token_ids"] + each["token_ids"] for each in rollouts]
    scores = complete(url, prompt=texts, echo=True, max_tokens=0)
    shifts, moves = [], []
    for old, new in zip(rollouts, scores, strict=True):
        sampled = np.array(old["logprobs"]["token_logprobs"])
        shifts.append(abs(new["logprobs"]["token_logprobs"][-len(sampled) :] - sampled))
        moves.append((experts(new)[:-1] != experts(old)).any(-1))
    return {
        "logprob_shift": float(np.concatenate(shifts).mean()),
        "rerouted": float(np.concatenate(moves).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of a router or a worker")
    parser.add_argument("checkpoints", nargs="+", help="paths on the workers' machines")
    arguments = parser.parse_args()
    url = arguments.url
    for step, checkpoint in enumerate(arguments.checkpoints):
        rollouts = complete(url, prompt=PROMPTS, n=SAMPLES, max_tokens=16, temperature=1, seed=step)
        before = score(url, rollouts)  # On the CPU kernels, both figures are exactly 0.
        # A trainer would now reward the rollouts, take a step, and save the checkpoint.
        began = time.monotonic()
        update = post(f"{url}/update_weights_from_disk", {"model_path": checkpoint})
        line = {"version": update["system_fingerprint"], "seconds": time.monotonic() - began}
        print(json.dumps(line | {"before": before, "after": score(url, rollouts)}))


if __name__ == "__main__":
    main()
