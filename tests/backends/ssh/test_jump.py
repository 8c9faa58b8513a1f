import contextlib
import signal
import time
from dataclasses import replace

import pytest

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
from tests.lab.sshd import find_free_port

pytestmark = pytest.mark.server


@pytest.fixture
def bastion(servers):
    return servers.start("bastion")


def test_all_nodes_share_one_connection_that_survives_their_closing(servers, connect, bastion):
    def close_while_sending(transport, host):
        pipe = transport.open(host, ["head", "-c", "1"])
        with contextlib.closing(pipe), contextlib.suppress(OSError):
            pipe.send(bytes(200_000))
        return True

    node, transport = servers.start("node", "MaxStartups 100"), connect(jump="bastion")
    assert all(map_hosts_concurrently(close_while_sending, transport, [node.host] * 32))
    assert can_connect(transport, node.host)
    assert bastion.count_logins() == 1


@pytest.mark.parametrize("where", ["target", "ssh_config", "nested"])
def test_chains(servers, connect, configure, bastion, node, where):
    inner = servers.start("inner")
    chain = f"bastion,{servers.user}@127.0.0.1:{inner.port}"
    if where == "ssh_config":
        configure("Host node", f"ProxyJump {chain}")
    elif where == "nested":
        configure("Host node", "ProxyJump inner", "Host inner", "ProxyJump ssh://bastion")
    transport = connect(jump=chain if where == "target" else None)
    assert all(map_hosts_concurrently(can_connect, transport, [Host("node", "node")] * 3))
    assert (bastion.count_logins(), inner.count_logins(), node.count_logins()) == (1, 1, 3)


def test_it_reconnects_after_the_jump_host_restarts(connect, bastion, node):
    transport = connect(jump="bastion")
    pipe = transport.open(node.host, ["cat"])
    bastion.stop()
    assert pipe.receive() == b""
    bastion.start()
    assert can_connect(transport, node.host)


def test_stalled_jump_host_is_tried_once_and_not_attributed_to_nodes(connect, node):
    with StalledServer() as dead:
        transport = connect(jump=f"me@127.0.0.1:{dead.host.port}", connect_timeout=SHORT_TIMEOUT)
        errors = map_hosts_concurrently(capture_connect_error, transport, [node.host] * 100)
    reason = f"jump host me@127.0.0.1 port {dead.host.port}: no SSH banner within 1.5 s"
    assert {(error.reason, error.is_node_fault) for error in errors} == {(reason, False)}
    assert len(dead.clients) == 1


def test_frozen_jump_host_is_not_attributed_to_nodes(connect, bastion, node):
    transport = connect(jump="bastion", connect_timeout=LOGIN_TIMEOUT)
    assert can_connect(transport, node.host)
    bastion.signal(signal.SIGSTOP)
    for error in map_hosts_concurrently(capture_connect_error, transport, [node.host] * 10):
        assert error.reason.endswith("keepalive timeout")
        assert not error.is_node_fault


def test_frozen_jump_host_is_not_attributed_to_nodes_after_controller_stall(
    connect, bastion, node, monkeypatch
):
    ping, lag = SshSession._ping, [0.0]
    monkeypatch.setattr(SshSession, "_ping", lambda session: (time.sleep(lag[0]), ping(session)))
    transport = connect(jump="bastion", connect_timeout=LOGIN_TIMEOUT)
    assert can_connect(transport, node.host)
    lag[0] = float(LOGIN_TIMEOUT)  # Delays the reader thread, which counts idle intervals.
    bastion.signal(signal.SIGSTOP)
    assert not capture_connect_error(transport, node.host).is_node_fault


def test_failures_behind_jump_host_are_attributed_to_nodes(connect, bastion, node):
    with StalledServer() as silent:
        hosts = [silent.host, *[replace(node.host, port=find_free_port())] * 20]
        errors = map_hosts_concurrently(
            capture_connect_error, connect(jump="bastion", connect_timeout=LOGIN_TIMEOUT), hosts
        )
    assert {(error.reason, error.is_node_fault) for error in errors} == {
        ("no SSH banner within 3 s", True),
        ("cannot connect: Connection refused", True),
    }


def test_a_jump_host_that_does_not_forward(servers, connect, node):
    servers.start("strict", "AllowTcpForwarding no")
    error = capture_connect_error(connect(jump="strict"), node.host)
    assert "does not forward" in error.reason
    assert not error.is_node_fault


def test_the_jump_hosts_key_is_checked(servers, connect, bastion, node):
    servers.known_hosts.write_text(f"{node.known_hosts_name} {node.public_keys['ed25519']}\n")
    error = capture_connect_error(connect(jump="bastion"), node.host)
    assert error.reason.endswith(f"port {bastion.port}: the host key is not recorded yet")
    assert can_connect(connect(jump="bastion", host_keys="accept-new"), node.host)


def test_proxy_command(servers, connect, configure, bastion, node):
    configure("Host 127.0.0.1", f"ProxyCommand ssh -F {servers.ssh_config} -W '[%h]:%p' bastion")
    assert can_connect(connect(), node.host)
    node.stop()
    error = capture_connect_error(connect(), node.host)
    assert (error.reason, error.is_node_fault) == ("cannot connect: Connection refused", True)
    bastion.stop()
    assert not capture_connect_error(connect(), node.host).is_node_fault


def test_a_proxy_command_that_is_not_installed(connect, configure, node):
    configure("ProxyCommand no-such-proxy-%h")
    error = capture_connect_error(connect(), node.host)
    assert "no-such-proxy" in error.reason
    assert not error.is_node_fault
