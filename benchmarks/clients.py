"""Runs third-party clients against the router. It compares guidellm with `baton bench serve`, and
lm-eval through Baton with lm-eval on transformers. The clients are large, so they are installed in
an environment of their own."""

import argparse
import itertools
import json
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

from tests.support.models import GRANITE, SMOL
from tests.support.servers import BATON, Servers, wait_for

PROMPT, GENERATED, CONCURRENCY, REQUESTS = 128, 32, 2, 16
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: %s}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{context}}"
doc_to_choice: "{{endings}}"
doc_to_target: 0
metric_list: [{metric: acc}]
"""


def run(*words: object) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL)


def finish(*processes: "subprocess.Popen[bytes]") -> None:
    if any([process.wait() for process in processes]):  # noqa: C419 (All must be waited for.)
        raise SystemExit("A client failed.")


def compare_benches(programs: Path, url: str, folder: Path) -> None:
    """Runs both benches at once, so that changes in the machine's speed affect both alike."""

    def has_requests() -> bool:
        with urllib.request.urlopen(f"{url}/workers") as reply:
            return theirs.poll() is not None or any(each["requests"] for each in json.load(reply))

    options = {
        "backend": f"openai_http,target={url},request_format=/v1/completions",
        "profile": f"concurrent,streams={CONCURRENCY}",
        "constraint": f"max_requests,count={REQUESTS}",
        "data": f"synthetic_text,prompt_tokens={PROMPT},output_tokens={GENERATED}",
        "output": f"json,path={folder}/theirs.json",
    }
    flags = (f"--{name}=kind={value}" for name, value in options.items())
    theirs = run(programs / "guidellm", "run", *flags, "--disable-console")
    wait_for(has_requests)
    load = f"--random-input-len={PROMPT} --random-output-len={GENERATED} --num-prompts={REQUESTS}"
    load += f" --max-concurrency={CONCURRENCY} --result-filename={folder}/ours.json --disable-tqdm"
    finish(theirs, run(*BATON, "bench", "serve", "--base-url", url, *load.split()))
    ours = json.loads((folder / "ours.json").read_text())
    metrics = json.loads((folder / "theirs.json").read_text())["benchmarks"][0]["metrics"]
    print("| Mean | guidellm | baton bench | Ratio |\n| --- | --- | --- | --- |")
    for name, key in (
        ("output_tokens_per_second", "output_throughput"),
        ("time_to_first_token_ms", "mean_ttft_ms"),
        ("inter_token_latency_ms", "mean_itl_ms"),
    ):
        value = metrics[name]["successful"]["mean"]
        print(f"| {key} | {value:.1f} | {ours[key]:.1f} | {value / ours[key]:.2f} |", flush=True)


def compare_likelihoods(programs: Path, url: str, folder: Path) -> None:
    """Compares log-likelihoods on a task that offers a passage its own ending and another's."""
    words = topics["specialnames"].split()
    passages = [(words[at : at + 100], words[at + 100 : at + 110]) for at in range(0, 2310, 110)]
    records = (
        {"context": " ".join(context), "endings": [" ".join(ending), " ".join(other)]}
        for (context, ending), (_, other) in itertools.pairwise(passages)
    )
    (folder / "task.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "task.yaml").write_text(TASK % (folder / "task.jsonl"))
    models = {
        "local-completions": f"model={SMOL},base_url={url}/v1/completions",
        "hf": f"pretrained={SMOL},dtype=float32",
    }
    found = []
    for model, settings in models.items():
        flags = "--tasks=local", f"--include_path={folder}", f"--output_path={folder / model}"
        flags += f"--model={model}", f"--model_args={settings}", "--batch_size=8", "--device=cpu"
        finish(run(programs / "lm_eval", *flags, "--log_samples"))
        lines = next((folder / model).rglob("samples_*.jsonl")).read_text().splitlines()
        found.append(
            [float(each[0]) for line in lines for each in json.loads(line)["filtered_resps"]]
        )
    worst = max(abs(ours - theirs) for ours, theirs in zip(*found, strict=True))
    print(
        f"lm-eval: {len(found[0])} log-likelihoods differ from transformers' by at most {worst:.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds guidellm and lm_eval")
    programs = parser.parse_args().programs
    for compare, flags in (
        (compare_benches, [GRANITE, "--quantization=w8a8"]),
        (compare_likelihoods, [SMOL, "--dtype=float32"]),
    ):
        with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers:
            compare(programs, servers.start("up", *flags).url, Path(folder))


if __name__ == "__main__":
    main()
