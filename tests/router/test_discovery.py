"""Finding workers by name, with the command lines of the Kubernetes manifests."""

import asyncio
import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from baton.cli.main import build_parser
from baton.cli.router import listed_workers
from baton.flags.parsing import UsageError, normalize
from baton.shared.http.access import Access
from tests.support.models import random_tokens
from tests.support.processes import free_port
from tests.support.servers import COMPLETIONS, GREEDY, SCRIPT, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "docs" / "deploy"
OBJECTS = list(yaml.safe_load_all((DEPLOY / "split.yaml").read_text()))
PREFILL, FIRST, SECOND, NOBODY = (f"127.0.0.{number}" for number in range(2, 6))


def specs(kind):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] == kind}


def container(role):
    (only,) = specs("Deployment")[f"baton-{role}"]["template"]["spec"]["containers"]
    return only


def command(role, **changes):
    """Returns a container's arguments with their variables filled in, as the kubelet would."""
    values = next(each["data"] for each in OBJECTS if each["kind"] == "ConfigMap") | changes
    words = container(role)["args"]
    return [re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], word) for word in words]


def parsed(words):
    return build_parser().parse_args(normalize(words))


class PrivateHosts:
    """A hosts file, and the only source of names, for a process in a mount namespace of its own."""

    def __init__(self, folder):
        self._file, switch = folder / "hosts", folder / "nsswitch.conf"
        self._file.touch()
        switch.write_text("hosts: files\n")
        mounts = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && shift 2'
        self.prefix = ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
        self.prefix += [str(self._file), str(switch), "env", "RESOLV_MULTI=on"]
        if subprocess.run([*self.prefix, "true"], capture_output=True).returncode:
            pytest.skip("this machine does not allow mount namespaces")

    def list(self, **roles):
        """A new file would not be the mounted one, so one write replaces the old contents."""
        lines = (f"{host} baton-{role}\n" for role, hosts in roles.items() for host in hosts)
        with self._file.open("r+") as file:
            file.write("".join(lines).ljust(400))


async def test_workers_join_and_leave_with_their_name_under_load(servers, tiny, tmp_path):
    hosts = PrivateHosts(tmp_path)
    port = free_port()
    flags = "--port", port, "--kv-transfer-config.kv_port", 0
    prefill, first, second = workers = [
        servers.start(*command(role, MODEL=tiny), "--host", host, *flags)
        for role, host in [("prefill", PREFILL), ("decode", FIRST), ("decode", SECOND)]
    ]
    router = servers.start(
        *(word.replace(":8000", f":{port}") for word in command("router")),
        *("--host", "127.0.0.1", "--discovery-interval", 0.05, "--log-format", "text"),
        program=[*hosts.prefix, *SCRIPT],
    )

    async def until(*expected):
        def states():
            return {(each["url"], each["healthy"], each["draining"]) for each in router.workers()}

        wanted = {(f"http://{host}:{port}", *state) for host, *state in expected}
        await asyncio.to_thread(wait_for, lambda: states() == wanted, 120)

    async def probe(server, role):
        kinds = (kind for kind in container(role) if kind.endswith("Probe"))
        paths = {kind: container(role)[kind]["httpGet"]["path"] for kind in kinds}
        return {kind: (await server.call(path))[0] for kind, path in paths.items()}

    async def until_warned(times):
        await asyncio.to_thread(wait_for, lambda: router.log.count("baton-decode has no") >= times)

    await until_warned(1)
    assert await probe(router, "router") == {"livenessProbe": 200, "readinessProbe": 503}
    hosts.list(prefill=[PREFILL], decode=[FIRST, NOBODY])
    await until((PREFILL, True, False), (FIRST, True, False), (NOBODY, False, False))
    for worker, host in zip(workers, (PREFILL, FIRST, SECOND), strict=True):
        worker.url = f"http://{host}:{port}"
    for server, role in [(router, "router"), (prefill, "prefill"), (first, "decode")]:
        assert set((await probe(server, role)).values()) == {200}

    prompts = [random_tokens(40, seed) for seed in range(3)]
    expected = [await router.choices(prompt) for prompt in prompts]
    answered, stop = 0, False

    async def keep_asking():
        nonlocal answered
        for prompt, answer in itertools.cycle(zip(prompts, expected, strict=True)):
            assert await router.choices(prompt) == answer
            answered += 1
            if stop:
                return

    async def more_answers():
        goal = answered + 20
        while answered < goal:
            await asyncio.sleep(0.01)

    generated = "vllm:generation_tokens_total"
    endless = GREEDY | {"prompt": [5], "max_tokens": 100_000, "stream": True}
    async with asyncio.TaskGroup() as load:
        for _ in range(3):
            load.create_task(keep_asking())
        async with router.open(COMPLETIONS, endless):
            hosts.list(prefill=[PREFILL], decode=[FIRST, SECOND])
            await until((PREFILL, True, False), (FIRST, True, False), (SECOND, True, False))
            await more_answers()
            hosts.list(prefill=[PREFILL], decode=[SECOND])
            await until((PREFILL, True, False), (FIRST, True, True), (SECOND, True, False))
            await more_answers()
            assert await second.metric(generated) > 0
            await first.until("vllm:num_requests_running", 1)  # It still has the stream.
        await until((PREFILL, True, False), (SECOND, True, False))
        await first.until_empty()
        before = await first.metric(generated)

        hosts.list()  # A name server that has lost the names takes no sound worker away.
        await until_warned(2)
        await more_answers()
        stop = True
    assert await first.metric(generated) == before
    assert await prefill.metric("vllm:prompt_tokens_total") > 0
    assert await router.metric("baton:failovers_total") == 0
    second.process.kill()
    await until((PREFILL, True, False))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--decoder-service d:8000", []),
        ("--prefiller-service p.svc.:8000", []),
        ("--decoder-service d:8000 --prefiller-ports 7", ["prefill 127.0.0.1:7"]),
    ],
)
def test_a_service_implies_no_other_worker(flags, expected):
    workers = listed_workers(parsed(["router", *flags.split()]))
    assert [f"{worker.role} {worker.id}" for worker in workers] == expected


@pytest.mark.parametrize("text", ["d", "d:0", "d:70000", "a..b:80", "http://d:80", "é:80"])
def test_a_service_needs_a_name_and_a_port(text):
    with pytest.raises(UsageError, match="is not a name and a port"):
        parsed(["router", "--decoder-service", text])


@pytest.mark.parametrize("role", ["router", "prefill", "decode"])
def test_the_manifests_fit_together(role):
    deployment, flags = specs("Deployment")[f"baton-{role}"], parsed(command(role))
    service = specs("Service")["baton" if role == "router" else f"baton-{role}"]
    pod = deployment["template"]
    assert service["selector"] == deployment["selector"]["matchLabels"] == pod["metadata"]["labels"]
    ports = {each["name"]: each["containerPort"] for each in container(role)["ports"]}
    probes = [probe for kind, probe in container(role).items() if kind.endswith("Probe")]
    assert {ports[probe["httpGet"]["port"]] for probe in probes} == {flags.port}
    assert {probe["httpGet"]["path"] for probe in probes} <= set(Access().keyless_paths)
    assert (service["ports"][0]["port"], flags.host) == (flags.port, "0.0.0.0")
    assert flags.drain_timeout + 5 < pod["spec"]["terminationGracePeriodSeconds"]
    if role != "router":
        router = parsed(command("router"))
        followed = router.prefiller_service if role == "prefill" else router.decoder_service
        assert (followed, service["clusterIP"]) == ([(f"baton-{role}", flags.port)], "None")


def test_the_image_has_every_source_and_a_command_that_parses():
    words = json.loads(re.search(r"(?m)^CMD (.+)", (DEPLOY / "Dockerfile").read_text())[1])
    assert parsed(words).host == "0.0.0.0"
    copied = set(re.findall(r"(?m)^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
    links = (path for path in (ROOT / "src" / "baton").iterdir() if path.is_symlink())
    assert {Path(os.readlink(link)).name for link in links} < copied
