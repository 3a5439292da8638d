"""`baton run-batch`, on OpenAI's batch files."""

import json

import pytest

from baton.offline.batch_file import read_lines
from baton.shared.errors import SetupError
from tests.support.models import random_tokens
from tests.support.servers import CHAT, COMPLETIONS, GREEDY, run_baton

TALK = [{"role": "user", "content": "Grüß dich,\u2028 du 🦜"}]
GOOD = [
    (COMPLETIONS, GREEDY | {"prompt": random_tokens(300), "max_tokens": 40}),
    (CHAT, {"messages": TALK, "seed": 1, "n": 2, "max_tokens": 5, "logprobs": True}),
    (COMPLETIONS, {"prompt": ["a", "b c"], "seed": 2, "echo": True, "logprobs": 1}),
    (CHAT, {"messages": TALK, "seed": 3, "guided_choice": ["yes", "no"]}),
]


def line(name, url, body, **others):
    fields = {"custom_id": name, "method": "POST", "url": url, "body": body} | others
    return json.dumps(fields, ensure_ascii=False).encode()


BAD = [
    (b'{"custom_id": "cut", "url": ', None, 400, "not valid JSON"),
    (b"[1]", None, 400, "JSON object"),
    (line("latin", COMPLETIONS, {"prompt": "X"}).replace(b"X", b"\xe9"), "latin", 400, "not text"),
    (line("route", "/v1/embeddings", {"input": "a"}), "route", 404, "url must be"),
    (line("verb", COMPLETIONS, {"prompt": "a"}, method="GET"), "verb", 400, "method"),
    (line("none", COMPLETIONS, None), "none", 400, "body"),
    (line("model", COMPLETIONS, {"prompt": "a", "model": "other"}), "model", 404, "other"),
    (line("field", COMPLETIONS, {"prompt": "a", "top_p": 7}), "field", 400, "top_p"),
    (line("long", COMPLETIONS, {"prompt": "a", "max_tokens": 10**7}), "long", 400, "context"),
    (line("stream", CHAT, {"messages": TALK, "stream": True}), "stream", 400, "stream"),
]


async def test_good_lines_get_the_bits_of_the_served_split_and_bad_ones_fail_alone(
    tiny, tiny_fleet, tmp_path
):
    good = [line(f"good-{number}", *request) for number, request in enumerate(GOOD)]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\n".join([good[0], *(each[0] for each in BAD), *good[1:]]))
    done = run_baton("run-batch", "-i", source, "-o", target, "--model", tiny, "--max-num-seqs", 2)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert f"{len(BAD)} failed, the first on line 2" in done.stderr
    first, *others = map(json.loads, target.read_bytes().splitlines())

    for number, (result, bad) in enumerate(zip(others, BAD, strict=False), 2):
        _, name, status, cause = bad
        assert (result["custom_id"], result["response"]["status_code"]) == (name, status)
        assert (cause in result["error"]["message"], result["error"]["line"]) == (True, number)

    answered = [first, *others[len(BAD) :]]
    for number, (result, request) in enumerate(zip(answered, GOOD, strict=True)):
        assert (result["custom_id"], result["error"]) == (f"good-{number}", None)
        body, served = result["response"]["body"], await tiny_fleet.ok(*request)
        assert (body["choices"], body["object"]) == (served["choices"], served["object"])
        assert body["usage"]["total_tokens"] == served["usage"]["total_tokens"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, ending):
    text = "".join(line(str(n), *request).decode() + ending for n, request in enumerate(GOOD))
    (path := tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    parsed = [each.parse() for each in read_lines(path)]
    assert [(dialect.route, body) for dialect, body in parsed] == GOOD


@pytest.mark.parametrize(
    ("content", "cause"),
    [("\n", "no requests"), ('[{"url": "a"}]', "not JSONL"), ('{\n  "url": "a"\n}', "not JSONL")],
)
def test_a_file_of_another_kind_is_refused_by_name(tmp_path, content, cause):
    (path := tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(SetupError, match=cause):
        read_lines(path)


def test_a_wrong_path_is_refused_before_the_model_loads(tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(content := line("a", *GOOD[0]))
    for files, cause in [
        ((source, source), "would overwrite"),
        ((tmp_path / "absent", tmp_path / "out"), "Cannot read"),
        ((source, source / "out"), "Cannot write"),
    ]:
        done = run_baton("run-batch", "-i", files[0], "-o", files[1], "--model", tmp_path / "none")
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert source.read_bytes() == content
