import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import baton
from baton.cli.main import build_parser
from baton.flags.engine_flags import worker_options
from tests.released import inputs, surface
from tests.released.surface import keys_of, missing, recorded
from tests.support.servers import CHAT, COMPLETIONS, run_baton

WRONG = [[1.5]]  # No field takes this value.


@pytest.fixture(scope="module")
def deployment(module_servers, tiny):
    return surface.Deployment(module_servers, tiny)


def test_every_command_keeps_its_flags_and_their_choices():
    today = surface.flags()
    for command, lines in today.items():
        if "--compilation-config VALUE" in lines:  # It lists no choices, as it takes any value.
            needed = {"baton run-batch": "-i a -o b", "baton bench split": "--goodput itl:1"}
            words = f"{command} {needed.get(command, '')} --compilation-config=0".split()[1:]
            assert worker_options(build_parser().parse_args([*words, "--model=m"]))
            lines.append("--compilation-config=0")
    assert missing(recorded("flags"), today) == []


def test_json_flags_keep_their_keys(tmp_path):
    """Keys are checked in order, so an error about a last, unknown key vouches for the others."""

    def error_of(case):
        flag, value = case
        words = "serve", tmp_path, "--port", 0, "-dp", 2, "-ep", "--enable-eplb"
        return run_baton(*words, flag, json.dumps(value | {"zzz": 1})).stderr

    cases = [(flag, value) for flag, values in inputs.JSON_FLAGS.items() for value in values]
    with ThreadPoolExecutor(2) as pool:
        for (flag, _), error in zip(cases, pool.map(error_of, cases), strict=True):
            assert flag in error and "zzz" in error, error


def test_the_source_still_names_every_environment_variable():
    """Other tests show what each variable does. Some of them take several ranks or Ray."""
    folders = os.walk(Path(baton.__file__).parent, followlinks=True)
    files = (Path(folder, name) for folder, _, names in folders for name in names)
    source = "".join(file.read_text() for file in files if file.suffix == ".py")
    assert [name for name in inputs.ENVIRONMENT if f'"{name}"' not in source] == []


def test_max_prefill_num_is_the_default_of_its_flag(tmp_path):
    done = run_baton("serve", tmp_path, "--port", 0, env=os.environ | {"MAX_PREFILL_NUM": "0"})
    assert "--max-prefill-batch: 0 must be at least 1" in done.stderr


@pytest.mark.parametrize("role", inputs.ROUTES)
def test_every_route_keeps_its_method(deployment, role):
    def status(route):
        route = route.format(id=f"127.0.0.1:{deployment.ports['decode']}", lease="0" * 32)
        return deployment.call(role, route, None if route.startswith("GET") else {})[0]

    # Removing the only decode worker would stop the other tests. `router_replies` removes a spare.
    routes = [route for route in inputs.ROUTES[role] if route != "DELETE /workers/{id}"]
    assert [route for route in routes if status(route) not in (200, 204, 400)] == []
    assert status("GET /nowhere") == 404


def field_paths(value, path=()):
    """Yields the path of every field in a body, nested ones included."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from field_paths(item, (*path, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*path, key)
            if key not in inputs.FREE_FORM:
                yield from field_paths(item, (*path, key))


def with_wrong_value(body, path):
    inner = body = copy.deepcopy(body)
    for step in path[:-1]:
        inner = inner[step]
    inner[path[-1]] = WRONG
    return body


def refused_field(deployment, role, path, body):
    status, text, _ = deployment.call(role, f"POST {path}", body)
    return json.loads(text)["error"]["param"] if status == 400 else None


@pytest.mark.parametrize("route", inputs.REQUESTS)
def test_every_request_field_is_accepted_and_read(deployment, route):
    """Unknown fields are ignored, so only the refusal of a wrong value shows that one is read."""
    for body in inputs.REQUESTS[route]:
        status, text, _ = deployment.call("router", f"POST {route}", body)
        assert status == 200, (body, text)
        for path in field_paths(body):
            wrong = with_wrong_value(body, path)
            assert refused_field(deployment, "router", route, wrong) == path[0], path


def test_a_worker_reads_kv_transfer_params(deployment):
    for params in (WRONG, {"do_remote_decode": WRONG}, {"do_remote_prefill": True}):
        body = inputs.PROMPT | {"kv_transfer_params": params}
        assert refused_field(deployment, "decode", COMPLETIONS, body) == "kv_transfer_params"


def test_fields_that_would_change_the_answer_are_not_ignored(deployment):
    for name in inputs.NEVER_IGNORED:
        assert refused_field(deployment, "router", CHAT, inputs.MESSAGES | {name: WRONG}) == name


@pytest.mark.parametrize("role", ["router", "decode"])
def test_replies_keep_their_keys(deployment, role):
    assert missing(recorded("replies"), surface.replies(deployment, role)) == []


def test_the_routers_own_replies_keep_their_keys(deployment):
    assert missing(recorded("router_replies"), surface.router_replies(deployment)) == []


def test_the_hand_off_keeps_its_keys(deployment):
    assert missing(recorded("handoff_replies"), surface.handoff_replies(deployment)) == []


def test_metrics_keep_their_types_and_labels(deployment):
    assert missing(recorded("metrics"), surface.metrics(deployment)) == []


def test_a_bench_result_keeps_its_version_keys_and_types(deployment, tmp_path):
    result = surface.bench_result(deployment, tmp_path)
    assert result["format_version"] == 1
    assert set(keys_of(recorded("bench_serve"))) - set(keys_of(result)) == set()
