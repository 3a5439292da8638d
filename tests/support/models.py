"""The real models, real text for them, and the precisions."""

import random
from pydoc_data.topics import topics

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PRECISIONS = {
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "w8a8": {"dtype": "bfloat16", "quantization": "w8a8"},
}

LONG_TEXT = topics["specialnames"]  # from Python's language reference


def precision_flags(precision):
    return [f"--{name}={value}" for name, value in PRECISIONS[precision].items()]


def random_tokens(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(100, 49_000), k=length)
