import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from pytest_fabric.backends.ssh import limiter
from pytest_fabric.backends.ssh.session import SshSession
from pytest_fabric.core.hosts import Host
from tests.backends.ssh.helpers import (
    LOGIN_TIMEOUT,
    SHORT_TIMEOUT,
    StalledServer,
    can_connect,
    capture_connect_error,
    map_hosts_concurrently,
)
from tests.lab.common import wait_until
from tests.lab.sshd import find_free_port

pytestmark = pytest.mark.server


def test_a_closed_port(connect):
    error = capture_connect_error(connect(), Host("gone", "127.0.0.1", find_free_port()))
    assert (error.reason, error.is_node_fault) == ("cannot connect: Connection refused", True)


def test_a_host_that_drops_packets(connect):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address):
            error = capture_connect_error(
                connect(connect_timeout=SHORT_TIMEOUT), Host("full", *address)
            )
    assert (error.reason, error.is_node_fault) == ("connection timed out after 1.5 s", True)


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [
        (b"", "no SSH banner within 1.5 s"),
        (b"SSH-2.0-OpenSSH_9.2\r\n", "sshd stalled for 1.5 s during the login"),
        (
            b"HTTP/1.1 400 Bad Request\r\n",
            "the service on the port is not sshd: invalid SSH banner",
        ),
        (b"SSH-2.0-x\r\n" + bytes(range(256))[::-1], "during the login"),
    ],
    ids=["silent", "banner", "http", "garbage"],
)
def test_a_server_that_stalls(connect, greeting, reason):
    with StalledServer(greeting) as server:
        error = capture_connect_error(connect(connect_timeout=SHORT_TIMEOUT), server.host)
    assert reason in error.reason
    assert error.is_node_fault


@pytest.mark.parametrize(
    ("step", "stage"),
    [("auth_publickey", "during the login"), ("open_session", "while opening a session")],
)
def test_sshd_freezes_during_connect(connect, node, monkeypatch, step, stage):
    original = getattr(SshSession, step)

    def freeze_first(*arguments):
        node.signal(signal.SIGSTOP)
        return original(*arguments)

    monkeypatch.setattr(SshSession, step, freeze_first)
    error = capture_connect_error(connect(connect_timeout=LOGIN_TIMEOUT), node.host)
    assert (error.reason, error.is_node_fault) == (f"sshd stalled for 3 s {stage}", True)


def test_unbounded_banner_is_rejected(connect):
    with StalledServer(b"x" * 300_000) as server:
        error = capture_connect_error(connect(connect_timeout="600"), server.host)
    assert error.reason == "the service on the port is not sshd: invalid SSH banner"


def test_sshd_that_opens_no_sessions(connect, servers):
    error = capture_connect_error(connect(), servers.start("closed", "MaxSessions 0").host)
    assert error.reason == "sshd rejected the request while opening a session"


def test_logins_throttled_by_max_startups_are_retried(connect, servers):
    limited = servers.start("limited", "MaxStartups 2")
    assert all(map_hosts_concurrently(can_connect, connect(), [limited.host] * 6))
    assert "past MaxStartups" in limited.log.read_text()


def test_stalled_logins_wait_concurrently_and_close_cancels_them(connect, node):
    transport, count = connect(connect_timeout="20"), 2 * limiter.MAX_CONCURRENT_LOGINS + 1
    with StalledServer() as stalled, ThreadPoolExecutor(count) as pool:
        waiting = [
            pool.submit(capture_connect_error, transport, stalled.host) for _ in range(count)
        ]
        wait_until(lambda: len(stalled.clients) == count, "a connection to every stalled node")
        assert can_connect(transport, node.host)
        assert not any(attempt.done() for attempt in waiting)
        transport.close()
        errors = {(a.result().reason, a.result().is_node_fault) for a in waiting}
    assert errors == {("the run has ended", False)}


def test_busy_controller_admits_no_more_logins(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(limiter, "_get_idle_seconds", lambda: clock[0])
    limited = limiter.ConnectionLimiter(admission_seconds=0.01)
    slots = [limited.acquire_slot() for _ in range(limiter.MAX_CONCURRENT_LOGINS + 1)]
    for slot in slots[:-1]:
        slot.__enter__()
    with ThreadPoolExecutor() as pool:
        extra_login = pool.submit(slots[-1].__enter__)
        assert not wait([extra_login], 0.2).done
        clock[0] += 1
        extra_login.result(30)
