"""Two hosts on one machine."""

import contextlib
import secrets
import subprocess

import pytest

ADDRESSES = "192.0.2.1", "192.0.2.2"


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@pytest.fixture
def two_hosts():
    """Command prefixes for two network namespaces that reach each other and nothing else."""
    names = [f"baton-{secrets.token_hex(3)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                _ip(f"netns add {name}")
                stack.callback(_ip, f"netns del {name}")
            _ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this machine does not allow network namespaces")
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev cable")
            for link in ("lo", "cable"):
                _ip(f"-n {name} link set {link} up")
        yield [["ip", "netns", "exec", name] for name in names]
