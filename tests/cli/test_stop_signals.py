"""A signal at an awkward moment stops a server without a traceback."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, signal, socket
from baton.cli import main, server_flags

def before(owner, name, work):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (work(), real(*arguments))[1])

def stop():
    signal.raise_signal({number})

class HalfMade:
    def __init__(self):
        stop()
        self.file = None
    def __del__(self):
        self.file

def failing_import():
    try:
        stop()
    except BaseException as error:
        raise ImportError from error

{trap}
main.main(["router", "--port", "0", "--decoder-ports"])
"""
IN_THE_LOOP = "before(socket, 'socketpair', stop)"  # The event loop's constructor calls it.


@pytest.mark.parametrize(
    ("trap", "number", "status"),
    [
        ("before(server_flags, 'listener', HalfMade)", signal.SIGINT, 130),
        ("before(server_flags, 'listener', failing_import)", signal.SIGTERM, 1),
        (IN_THE_LOOP, signal.SIGINT, 0),
        (IN_THE_LOOP, signal.SIGTERM, 0),
        (f"{IN_THE_LOOP}; atexit.register(stop)", signal.SIGINT, -signal.SIGINT),
    ],
)
def test_a_server_stops_quietly(trap, number, status):
    program = PROGRAM.format(trap=trap, number=int(number))
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr
    assert done.returncode == status
