import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.backends.ssh.helpers import LOGIN_TIMEOUT, read_all
from tests.lab.common import wait_until

pytestmark = pytest.mark.server


@pytest.mark.parametrize("jump", [None, "node"])
def test_full_duplex_transfer_survives_rekeying(connect, servers, jump):
    node, data = servers.start("node", "RekeyLimit 1M"), random.Random(0).randbytes(6_000_000)
    pipe = connect(jump=jump).open(node.host, ["head", "-c", str(len(data))])
    with ThreadPoolExecutor() as pool:
        output = pool.submit(read_all, pipe)
        pipe.send(data)
        assert output.result() == data


@settings(
    max_examples=5,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1))
@example(["", "a b", "$(id)", "`id`", "it's", '"', "\\", "*", "~", "x\ny", "; true"])
def test_arguments_are_passed_verbatim(connect, node, words):
    pipe = connect().open(node.host, ["printf", "%s\\0", *words])
    assert read_all(pipe).decode().split("\0")[:-1] == words


def test_stderr_is_drained_and_truncated_to_its_tail(connect, node):
    script = "head -c 1000000 /dev/zero >&2; echo last >&2; echo done"
    pipe = connect().open(node.host, ["sh", "-c", script])
    assert read_all(pipe) == b"done\n"
    assert pipe.read_stderr_tail().endswith("last\n")
    assert len(pipe.read_stderr_tail()) == 4096


def test_missing_program_is_reported_on_stderr(connect, node):
    pipe = connect().open(node.host, ["no-such-python"])
    assert read_all(pipe) == b""
    assert "no-such-python" in pipe.read_stderr_tail()


@pytest.mark.parametrize("closed", ["pipe", "transport"])
@pytest.mark.parametrize("jump", [None, "node"])
def test_closing_ends_the_program_and_releases_the_reader(connect, node, closed, jump):
    transport = connect(jump=jump)
    pipe = transport.open(node.host, ["sh", "-c", "echo $$; exec cat"])
    program = Path(f"/proc/{int(pipe.receive())}/exe")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pipe.receive)
        for _ in range(2):
            (pipe if closed == "pipe" else transport).close()
        assert waiting.result(30) == b""
    with pytest.raises(OSError, match=r"ended|closed"):
        pipe.send(b"more")
    wait_until(lambda: not program.exists(), "the program to end")


def test_a_program_that_neither_prints_nor_reads_outlives_the_timeout(connect, node):
    script = f"sleep {float(LOGIN_TIMEOUT) * 1.5}; head -c 6000000 | wc -c"
    pipe = connect(connect_timeout=LOGIN_TIMEOUT, jump="node").open(node.host, ["sh", "-c", script])
    pipe.send(bytes(6_000_000))
    assert read_all(pipe) == b"6000000\n"


def test_frozen_connection_unblocks_reader_and_writer(connect, node):
    pipe = connect(connect_timeout=LOGIN_TIMEOUT).open(node.host, ["cat"])
    node.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pipe.receive)
        with pytest.raises(OSError, match=r"ended|closed"):
            pipe.send(bytes(10_000_000))
        assert waiting.result(30) == b""
    assert "no response for 3 s" in pipe.read_stderr_tail()
