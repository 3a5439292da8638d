import os
import pty
import signal
import subprocess

import pytest

from tests.support.models import SMOL
from tests.support.servers import BATON, CHAT, run_baton


@pytest.fixture(scope="module")
def worker(module_servers):
    return module_servers.start("serve", SMOL, "--max-model-len", 2048)


def words(worker, *more):
    return ["chat", "--url", f"{worker.url}/v1", "--temperature", "0", *more]


async def test_each_answer_follows_the_conversation_until_a_reset(worker):
    talk, answers = [{"role": "system", "content": "Be brief."}], []
    for question in ("I am Ada.", "Who am I?"):
        talk.append({"role": "user", "content": question})
        reply = await worker.ok(CHAT, {"messages": talk, "temperature": 0, "max_tokens": 8})
        talk.append(reply["choices"][0]["message"])
        answers.append(talk[-1]["content"])
    flags = "--system-prompt", "Be brief.", "--max-tokens", "8"
    done = run_baton(*words(worker, *flags), input="I am Ada.\n\nWho am I?\n/reset\nI am Ada.\n")
    assert done.stdout == "".join(f"{answer}\n" for answer in [*answers, answers[0]])


def test_ctrl_c_stops_an_answer_and_an_error_does_not_end_the_chat(worker):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([*BATON, *words(worker)], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 1)

    try:
        read_until(b"> ")
        os.write(ours, b"Tell a very long story about a dragon.\n")
        read_until(b" the")
        process.send_signal(signal.SIGINT)
        read_until(b"> ")
        os.write(ours, b"1" * 2100 + b"\n")
        read_until(b"maximum context length")
        read_until(b"> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)


def test_a_wrong_model_is_one_line(worker):
    done = run_baton(*words(worker, "--model-name", "other", "-q", "Hi"))
    assert done.returncode == 1
    assert (
        done.stderr
        == f"baton: error: HTTP 404: The model 'other' does not exist. This server has {SMOL}.\n"
    )


def test_pasted_lines_are_one_question_and_help_is_none(worker):
    ours, theirs = pty.openpty()
    command = [*BATON, *words(worker, "--model", SMOL, "--max-tokens", "1")]
    before = worker.log.count(CHAT)
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        for typed in (b"/help\n", b"One\n\ntwo\nthree\n", b"/exit\n"):
            seen = b""
            while not seen.endswith(b"> "):
                seen += os.read(ours, 1)
            os.write(ours, typed)
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)
    assert worker.log.count(CHAT) == before + 1
