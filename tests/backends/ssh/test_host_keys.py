"""Tests host key verification. OpenSSH's client must give the same result in each case."""

import pytest

from pytest_fabric.core.hosts import Host
from tests.backends.ssh.helpers import (
    can_connect,
    can_openssh_connect,
    capture_connect_error,
    map_hosts_concurrently,
    run_ssh_keygen,
)
from tests.lab.common import make_key, write

pytestmark = pytest.mark.server

UNKNOWN = "the host key is not recorded yet"
CHANGED = "the host key differs from the recorded one"
REVOKED = "the host key is revoked"


def assert_login_outcome(servers, transport, server, reason):
    if reason is None:
        assert can_connect(transport, server.host)
    else:
        error = capture_connect_error(transport, server.host)
        assert (error.reason, error.is_node_fault) == (reason, False)
        assert server.count_logins() == 0
    assert can_openssh_connect(servers, server.host.name) == (reason is None)


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("", UNKNOWN),
        ("{name} {ecdsa}", None),
        ("{name} {rsa}", None),
        ("{name} {other}\n{name} {ed25519}", None),
        ("{name} {other}", CHANGED),
        ("127.0.0.1 {ed25519}", None),
        ("127.0.0.1 {other}", UNKNOWN),
        ("[127.0.0.1]:1 {ed25519}", UNKNOWN),
        ("{name} {ed25519}\n@revoked * {ed25519}", REVOKED),
    ],
)
def test_plain_keys(servers, connect, tmp_path, lines, reason, hashed):
    server = servers.start("node", key_types=("ed25519", "ecdsa", "rsa"))
    keys = server.public_keys | {"other": make_key(tmp_path / "other")}
    servers.known_hosts.write_text(lines.format(name=server.known_hosts_name, **keys) + "\n")
    if hashed:
        run_ssh_keygen("-H", "-f", servers.known_hosts)
    assert_login_outcome(servers, connect(), server, reason)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("[127.0.0.?]:* {key}", None),
        ("*,![127.0.0.1]:*,!127.0.0.1 {key}", UNKNOWN),
        ("# note\r\n\r\nbroken\r\nx ssh-rsa !\r\n  elsewhere,{name}\t{key} comment\r", None),
        ("@cert-authority * {key}", UNKNOWN),
    ],
)
def test_patterns_and_malformed_lines(servers, connect, node, lines, reason):
    key = node.public_keys["ed25519"]
    servers.known_hosts.write_text(lines.format(name=node.known_hosts_name, key=key) + "\n")
    assert_login_outcome(servers, connect(), node, reason)


@pytest.mark.parametrize(
    ("kind", "signing", "lines", "reason"),
    [
        ("ed25519", "-h -n 127.0.0.1", "", None),
        ("rsa", "-h -n 127.0.0.1", "", None),
        ("ecdsa", "-h -n 127.0.0.1", "", None),
        ("ed25519", "-h -n other", "", f"{UNKNOWN}, and its certificate is for another name"),
        ("ed25519", "-h -n other", "* {key}", None),
        (
            "ed25519",
            "-h -n 127.0.0.1 -V -2d:-1d",
            "",
            f"{UNKNOWN}, and its certificate has expired or is not valid yet",
        ),
        ("ed25519", "-h -n 127.0.0.1", "@revoked * {authority}", REVOKED),
        ("ed25519", "-h -n 127.0.0.1", "@revoked * {key}", REVOKED),
    ],
)
def test_host_certificates(servers, connect, tmp_path, kind, signing, lines, reason):
    authority, key = make_key(tmp_path / "ca"), make_key(tmp_path / "host", kind)
    run_ssh_keygen("-s", tmp_path / "ca", "-I", "id", *signing.split(), tmp_path / "host.pub")
    options = f"HostKey {tmp_path}/host", f"HostCertificate {tmp_path}/host-cert.pub"
    server = servers.start("node", *options, key_types=())
    text = f"@cert-authority * {authority}\n{lines.format(authority=authority, key=key)}\n"
    servers.known_hosts.write_text(text)
    assert_login_outcome(servers, connect(), server, reason)
    servers.known_hosts.write_text(f"@cert-authority * {make_key(tmp_path / 'untrusted')}\n")
    assert capture_connect_error(connect(), server.host).reason == UNKNOWN


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("revoked", [False, True])
def test_revocation_lists(servers, connect, configure, node, tmp_path, binary, revoked):
    key = node.public_keys["ed25519"] if revoked else make_key(tmp_path / "other")
    path = write(tmp_path / "revoked", f"{key}\n")
    if binary:
        run_ssh_keygen("-k", "-f", tmp_path / "krl", path)
    configure(f"RevokedHostKeys {tmp_path / 'krl' if binary else path}")
    assert_login_outcome(servers, connect(), node, REVOKED if revoked else None)


def test_an_alias_in_a_global_file(servers, connect, configure, node, tmp_path):
    servers.known_hosts.write_text("")
    write(tmp_path / "all hosts", f"gpu-a {node.public_keys['ed25519']}\n")
    configure("HostKeyAlias GPU-a", f'GlobalKnownHostsFile /dev/null "{tmp_path}/all hosts"')
    assert_login_outcome(servers, connect(), node, None)


@pytest.mark.parametrize("hashing", ["yes", "no"])
def test_accept_new_records_each_key_once(servers, connect, configure, hashing):
    hosts = [servers.start(f"node{n}").host for n in range(3)]
    servers.known_hosts.write_text("# no newline at the end")
    configure(f"HashKnownHosts {hashing}")
    errors = map_hosts_concurrently(capture_connect_error, connect(), hosts)
    assert {error.reason for error in errors} == {UNKNOWN}
    assert "`access.host_keys: accept-new`" in errors[0].next_step

    assert all(map_hosts_concurrently(can_connect, connect(host_keys="accept-new"), hosts * 3))
    recorded = servers.known_hosts.read_text().splitlines()[1:]
    assert [line.startswith("|1|") for line in recorded] == [hashing == "yes"] * 3
    assert all(map_hosts_concurrently(can_connect, connect(), hosts))
    assert can_openssh_connect(servers, "node0")


@pytest.mark.parametrize("setting", ["accept-new", "no"])
def test_permissive_ssh_config_records_new_keys_but_rejects_changed_ones(
    connect, configure, node, tmp_path, setting
):
    configure(f"StrictHostKeyChecking {setting}")
    file = tmp_path / "new/known_hosts"
    assert can_connect(connect(known_hosts=file), node.host)
    assert file.read_text() == f"{node.known_hosts_name} {node.public_keys['ed25519']}\n"
    file.write_text(f"{node.known_hosts_name} {make_key(tmp_path / 'other')}\n")
    assert (
        capture_connect_error(connect(known_hosts=file, host_keys="accept-new"), node.host).reason
        == CHANGED
    )


def test_ipv6(servers, connect):
    try:
        server = servers.start("six", address="::1")
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    assert can_connect(connect(), server.host)
    assert can_connect(connect(jump=f"[::1]:{server.port}"), Host("six", "six"))
