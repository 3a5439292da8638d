"""Starts the tests' `python -m baton…` processes quickly, by forking one that has done the imports.

Importing torch and transformers takes most of a tiny worker's life, and the tests start hundreds.
So `running` makes `subprocess.Popen` ask a fork server for such commands. The result is a real
process and the caller's own child, with the files, environment and folder that it was given. It
gets a fork server of its own, for its workers or ranks. Any other command starts as usual, such as
the `baton` script, with which the tests of start-up and installation run.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import threading

NAME = "forkserver"
_PRELOADED = "baton.cli.main", "baton.cli.worker", "baton.llm", "matplotlib.figure"
_READ_ON_IMPORT = "PYTHON", "OMP_", "MKL_", "HF_", "LD_", "CUDA_"
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_prctl = ctypes.CDLL(None).prctl


@contextlib.contextmanager
def running():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)
    with server, ours:
        original = _install(ours)
        try:
            yield
        finally:
            subprocess.Popen._execute_child = original


def _settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_ON_IMPORT)}


def _install(link):
    original, lock = subprocess.Popen._execute_child, threading.Lock()
    settings = _settings(os.environ)

    def execute(popen, *arguments):
        given = inspect.signature(original).bind(popen, *arguments).arguments
        words = [] if given["shell"] else [str(word) for word in given["args"] if word != "-P"]
        environment = dict(os.environ if given["env"] is None else given["env"])
        is_baton = words[:2] == [sys.executable, "-m"] and words[2].startswith("baton")
        if not is_baton or _settings(environment) != settings:
            return original(popen, *arguments)
        streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
        files = {number: number if file == -1 else file for number, file in enumerate(streams)}
        files |= {file: file for file in given["pass_fds"]}
        folder = os.path.abspath(given["cwd"] or ".")
        request = words[2:], environment, folder, given["start_new_session"], list(files)
        with lock:
            _prctl(_SET_CHILD_SUBREAPER, 1)  # This process adopts the orphan that the server makes.
            socket.send_fds(link, [json.dumps(request).encode()], list(files.values()))
            popen.pid, popen._child_created = int(link.recv(32)), True
            _prctl(_SET_CHILD_SUBREAPER, 0)
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        popen._close_pipe_fds(*(given[name] for name in pipes))

    subprocess.Popen._execute_child = execute
    return original


def _serve(link):
    """Forks for each request. It returns only in a new process, with that one's request."""
    _prctl(_SET_NAME, NAME.encode())
    while True:
        request = b""
        with contextlib.suppress(ConnectionError):
            request, files, _, _ = socket.recv_fds(link, 1 << 20, 16)
        if not request:
            os._exit(0)
        reader, writer = os.pipe()
        if (middle := os.fork()) == 0:
            if orphan := os.fork():
                os.write(writer, b"%d" % orphan)
                os._exit(0)
            for file in (reader, writer, link.detach()):
                os.close(file)
            return json.loads(request), files
        os.waitpid(middle, 0)
        with contextlib.suppress(ConnectionError):  # The caller may have been killed meanwhile.
            link.send(os.read(reader, 32))
        for file in (reader, writer, *files):
            os.close(file)


def _become(request, files, link):
    (module, *arguments), environment, folder, new_session, numbers = request
    _prctl(_SET_NAME, b"python")
    if new_session:
        os.setsid()
    files = [link.detach(), *files]
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved[1:], numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _install(socket.socket(fileno=moved[0]))
    sys.argv[1:] = arguments
    if module != "baton":
        sys.modules.pop(module, None)  # It is about to run as __main__.
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _exit(status):
    """Runs after all other exit handlers. Tearing torch's modules down would take half a second."""
    sys.stdout.flush()
    os._exit(status[0])


def main():
    atexit.register(_exit, status := [1])
    link = socket.socket(fileno=os.dup(0))
    for module in _PRELOADED:
        importlib.import_module(module)
    import transformers

    transformers.AutoTokenizer, transformers.AutoConfig.for_model("llama")
    gc.freeze()
    while True:
        request, files = _serve(link)
        ours, link = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            link.close()
            break
        for file in (ours.detach(), *files):  # This is the new process's own fork server.
            os.close(file)
    try:
        _become(request, files, ours)
        sys.exit()
    except SystemExit as exit:
        status[0] = 1 if isinstance(exit.code, str) else exit.code or 0
        raise


if __name__ == "__main__":
    main()
