"""Requests drawn from the API's own schemas get an answer or a 4xx, on every route."""

import json
import urllib.error
import urllib.parse
import urllib.request

import msgspec
import pytest
from hypothesis import Phase, given, reject
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from baton.shared.dialects.chat import ChatBody
from baton.shared.dialects.completions import CompletionBody
from baton.shared.dialects.messages import MessagesBody
from baton.shared.dialects.responses import ResponsesBody
from baton.shared.protocol import routed
from baton.shared.protocol.task import Task
from baton.shared.worker.tokenizer_api import DetokenizeBody
from tests.support.dialects import MESSAGES, RESPONSES
from tests.support.fuzzing import fuzzing
from tests.support.schemas import SCHEMAS
from tests.support.servers import CHAT, COMPLETIONS

ASKED = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "tokens": [5]}
ASKED |= {"input": "Hi"}
# Bodies of these types. The routes that would make a server connect somewhere have none here.
POSTS = {
    COMPLETIONS: CompletionBody,
    CHAT: ChatBody,
    MESSAGES: MessagesBody,
    RESPONSES: ResponsesBody,
    "/tokenize": ChatBody,
    "/detokenize": DetokenizeBody,
}
WORKER_POSTS = {routed.PREPARE + CHAT: ChatBody}
OTHERS = "/ /activity /health /healthcheck /metrics /version /v1/models"
OTHERS += " /v1/models/ /tokenizer_info /workers /workers/ /leases/ /page/"
LIKELY = {  # values that chance would not find
    "guided_json": st.sampled_from(list(SCHEMAS.values())),
    "prompt": st.lists(st.text(min_size=1) | st.lists(st.integers(0, 50_000)), max_size=3)
    | st.lists(st.integers(0, 50_000)),
    "tools": st.sampled_from(
        [[{"function": {"name": "f", "parameters": s}}] for s in SCHEMAS.values()]
    ),
}

fuzz = fuzzing(40, phases=[Phase.generate])


@pytest.fixture(scope="module")
def fleet(module_servers, tiny):
    limits = "--max-model-len", 300, "--override-generation-config.max_new_tokens=8"
    return module_servers.start("up", tiny, "--reasoning-parser", "qwen3", "--seed", 0, *limits)


def bodies(kind):
    """A good request, with a few fields drawn from their schemas."""
    schema = msgspec.json.schema(kind)
    definitions = {"$defs": schema["$defs"]}
    fields = schema["$defs"][kind.__name__]["properties"]
    values = {
        name: from_schema(field | definitions) | LIKELY.get(name, st.nothing())
        for name, field in fields.items()
        if name not in ("model", "kv_transfer_params")
    }
    drawn = st.one_of(*(st.tuples(st.just(name), value) for name, value in values.items()))
    good = {name: ASKED[name] for name in ASKED.keys() & fields.keys()}
    return st.lists(drawn, min_size=1, max_size=5).map(lambda pairs: good | dict(pairs))


def tasks(max_tokens):
    """A good task, with a few fields, its own or its sampling's, drawn from their schemas."""
    definitions = msgspec.json.schema(Task)["$defs"]

    def some_fields(name):
        fields = definitions[name]["properties"]
        values = {key: from_schema(each | {"$defs": definitions}) for key, each in fields.items()}
        drawn = st.one_of(*(st.tuples(st.just(key), value) for key, value in values.items()))
        return st.lists(drawn, max_size=2).map(dict)

    def task(own, sampling):
        good = {"prompts": [{"tokens": [5]}], "sampling": {"max_tokens": max_tokens} | sampling}
        return good | own

    return st.builds(task, some_fields("Task"), some_fields("Sampling"))


def status_of(url, method, body=None, encode=lambda body: json.dumps(body).encode()):
    data = None if body is None else encode(body)
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, method=method), timeout=120
        ) as reply:
            text = reply.readline() if url.endswith(routed.LEASES) else reply.read()
            assert b'"code":5' not in text
            return reply.status
    except urllib.error.HTTPError as error:
        assert json.load(error)["error"]["message"]
        return error.code


@pytest.mark.parametrize("path", POSTS | WORKER_POSTS)
async def test_a_random_body(fleet, path):
    server, statuses = fleet if path in POSTS else fleet.worker("prefill"), []

    @fuzz
    @given(bodies((POSTS | WORKER_POSTS)[path]))
    def post(body):
        statuses.append(status_of(server.url + path, "POST", body))
        assert statuses[-1] in (200, 400)

    post()
    assert 200 in statuses
    await fleet.until_empty()


@pytest.mark.parametrize("path", [routed.LOOKUP, routed.LEASES, routed.GENERATE + COMPLETIONS])
async def test_a_random_task(fleet, path):
    worker, statuses, generates = fleet.worker("prefill"), [], path.startswith(routed.GENERATE)

    @fuzz
    @given(tasks(max_tokens=2 * generates))
    def post(task):
        try:
            body = {"task": task} if generates else task
            statuses.append(status_of(worker.url + path, "POST", body, msgspec.msgpack.encode))
        except OverflowError:
            reject()  # Such an integer does not fit into msgpack.
        is_foreign = statuses[-1] == routed.OTHER_FINGERPRINT and task.get("fingerprint")
        assert statuses[-1] in (200, 400) or is_foreign

    post()
    assert {200, 400} <= set(statuses)
    await fleet.until_empty()


@fuzz
@given(st.sampled_from(OTHERS.split()), st.text(max_size=3), from_schema({"type": "object"}))
def test_a_random_call_to_the_other_routes(fleet, path, ending, body):
    path += urllib.parse.quote(ending) * path.endswith("/")
    for server in (fleet, fleet.worker("decode")):
        for method in ("GET", "POST", "PATCH", "DELETE"):
            assert status_of(server.url + path, method, None if method == "GET" else body) < 500
