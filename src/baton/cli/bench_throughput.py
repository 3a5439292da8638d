"""`baton bench throughput`: the engine's speed on one offline batch, as `vllm bench throughput`."""

import argparse
import gc
import json
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.bench.dataset import RandomDataset, Sample
from baton.cli import dataset_flags, report_flags
from baton.flags import engine_flags, parsing
from baton.sampling_params import SamplingParams
from baton.shared.errors import SetupError
from baton.shared.models.hub import locate_tokenizer
from baton.shared.protocol.limits import MAX_SAMPLES
from baton.shared.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from baton.llm import LLM

FORMAT_VERSION = 1


def define(parser: argparse.ArgumentParser) -> None:
    dataset_flags.define(parser, conversations=False)
    add = parser.add_argument_group("run").add_argument
    add("--prefix-len", type=parsing.bounded(int, 0), help="the same as --random-prefix-len")
    add("--disable-detokenize", action="store_true", help="leave the text out of the outputs")
    add("--n", type=parsing.bounded(int, 1, MAX_SAMPLES), default=1, help="answers to each prompt")
    add("--num-warmups", type=parsing.bounded(int, 0), default=0, help="prompts that do not count")
    add("--backend", choices=["vllm"], help="accepted for vLLM's sake")
    add("--disable-tqdm", action="store_true", help="no progress bar")
    add("--output-json", type=Path, metavar="FILE", help="write the result as JSON")
    engine_flags.define(parser)
    parser.set_defaults(run=run, dataset_name=None)


def run(given: argparse.Namespace) -> None:
    options = engine_flags.standalone_options(given).model
    model = options.model
    if given.output_json:
        report_flags.writable(given.output_json)
    samples, warmups = _draw(given, Tokenizer(locate_tokenizer(options)))
    from baton.llm import LLM  # It loads torch, which other commands do without.

    try:
        with LLM(model, **engine_flags.as_keywords(given)) as llm:
            gc.freeze()  # as a worker does
            _generate(llm, warmups, given, use_tqdm=False)
            start = time.perf_counter()
            prompt, output = _generate(llm, samples, given, not given.disable_tqdm)
            seconds = time.perf_counter() - start
    except (ValueError, RuntimeError) as error:
        raise SetupError(str(error)) from None
    print(
        f"Throughput: {len(samples) / seconds:.2f} requests/s, "
        f"{(prompt + output) / seconds:.2f} total tokens/s, "
        f"{output / seconds:.2f} output tokens/s\n"
        f"Total num prompt tokens:  {prompt}\nTotal num output tokens:  {output}"
    )
    if given.output_json:
        result = {
            "format_version": FORMAT_VERSION,
            "model_id": model,
            "elapsed_time": seconds,
            "num_requests": len(samples),
            "total_num_tokens": prompt + output,
            "total_output_tokens": output,
            "requests_per_second": len(samples) / seconds,
            "tokens_per_second": (prompt + output) / seconds,
        }
        given.output_json.write_text(json.dumps(result, indent=2) + "\n")


def _draw(given: argparse.Namespace, tokenizer: Tokenizer) -> tuple[list[Sample], list[Sample]]:
    """The run's prompts, and others for the warm-up, which must not fill the cache for the run."""
    given.dataset_name = given.dataset_name or ("sharegpt" if given.dataset_path else "random")
    if (given.input_len or given.prefix_len) and given.dataset_name != "random":
        raise SetupError("--input-len and --prefix-len need --dataset-name random.")
    if given.random_prefix_len is None and given.prefix_len:
        given.random_prefix_len = given.prefix_len
    drawn = dataset_flags.dataset(given).draw(
        tokenizer, given.num_prompts, random.Random(given.seed or 0)
    )
    samples = [sample for (sample,) in drawn]
    alike = RandomDataset(samples[0].prompt_tokens, samples[0].output_tokens)
    warmups = alike.draw(tokenizer, given.num_warmups, random.Random(f"warm-up {given.seed}"))
    return samples, [sample for (sample,) in warmups]


def _generate(
    llm: "LLM", samples: list[Sample], given: argparse.Namespace, use_tqdm: bool
) -> tuple[int, int]:
    """Returns the numbers of prompt tokens and of generated ones."""
    common = SamplingParams(n=given.n, ignore_eos=True, detokenize=not given.disable_detokenize)
    params = [replace(common, max_tokens=sample.output_tokens) for sample in samples]
    outputs = llm.generate([sample.prompt for sample in samples], params, use_tqdm=use_tqdm)
    generated = sum(len(answer.token_ids) for output in outputs for answer in output.outputs)
    return sum(len(output.prompt_token_ids) for output in outputs), generated
