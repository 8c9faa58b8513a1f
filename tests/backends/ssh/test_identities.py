import socket

import pytest
from cryptography.hazmat.primitives import serialization

from tests.backends.ssh.helpers import (
    SHORT_TIMEOUT,
    can_connect,
    can_openssh_connect,
    capture_connect_error,
    map_hosts_concurrently,
    run_ssh_keygen,
)
from tests.lab.common import make_key, write

pytestmark = pytest.mark.server


@pytest.fixture
def no_key_file(configure, node, tmp_path):
    configure(f"IdentityFile {tmp_path}/absent", keys=False)


@pytest.mark.usefixtures("no_key_file")
@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
@pytest.mark.parametrize("form", ["OpenSSH", "PKCS8"])
def test_key_files_even_with_crlf(servers, connect, node, tmp_path, kind, form):
    path = tmp_path / "my key"
    servers.authorized_keys.write_text(make_key(path, kind))
    key = serialization.load_ssh_private_key(path.read_bytes(), None)
    pem = key.private_bytes(
        serialization.Encoding.PEM,
        getattr(serialization.PrivateFormat, form),
        serialization.NoEncryption(),
    )
    path.write_bytes(pem.replace(b"\n", b"\r\n"))
    assert can_connect(connect(key=path), node.host)


@pytest.mark.usefixtures("no_key_file")
def test_keys_that_cannot_be_used_are_explained(servers, connect, node, tmp_path):
    run_ssh_keygen("-p", "-a", "1", "-N", "a secret", "-f", servers.key)
    make_key(tmp_path / "untrusted")
    reasons = {
        None: "there is no key to log in with",
        servers.key: f"{servers.key} is encrypted and not in ssh-agent",
        tmp_path / "typo": f"{tmp_path}/typo does not exist",
        write(tmp_path / "text", "hello"): "is not an RSA, ECDSA or Ed25519 private key",
        tmp_path / "untrusted": f"the login as {servers.user} was refused",
    }
    for key, reason in reasons.items():
        error = capture_connect_error(connect(key=key), node.host)
        assert reason in error.reason
        assert not error.is_node_fault


@pytest.mark.usefixtures("no_key_file")
@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
@pytest.mark.parametrize("setting", ["SSH_AUTH_SOCK", "$SSH_AUTH_SOCK", "{path}"])
def test_the_agent(servers, connect, configure, node, agent, monkeypatch, kind, setting):
    servers.authorized_keys.write_text(make_key(servers.key, kind))
    path = agent(servers.key)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(path) if "SOCK" in setting else "/absent")
    configure(f"IdentityAgent {setting.format(path=path)}")
    assert all(map_hosts_concurrently(can_connect, connect(), [node.host] * 3))


@pytest.mark.usefixtures("no_key_file")
def test_identities_only_with_many_agent_keys(servers, connect, configure, node, agent, tmp_path):
    others = [tmp_path / f"other{n}" for n in range(7)]
    for other in others:
        make_key(other)
    configure(f"IdentityAgent {agent(*others, servers.key)}")
    assert "was refused" in capture_connect_error(connect(), node.host).reason

    run_ssh_keygen("-p", "-a", "1", "-N", "a secret", "-f", servers.key)
    assert can_connect(connect(key=servers.key.with_suffix(".pub")), node.host)
    servers.key.with_suffix(".pub").unlink()
    configure("IdentitiesOnly yes")
    assert capture_connect_error(connect(), node.host).reason == "there is no key to log in with"
    assert can_connect(connect(key=servers.key), node.host)


def test_hung_agent_falls_back_to_key_file(connect, configure, node, tmp_path):
    with socket.create_server(str(tmp_path / "hung"), family=socket.AF_UNIX):
        configure(f"IdentityAgent {tmp_path}/hung")
        assert can_connect(connect(connect_timeout=SHORT_TIMEOUT), node.host)


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
@pytest.mark.parametrize("location", ["beside", "named", "agent", "named, key in agent"])
def test_user_certificates(servers, connect, configure, agent, tmp_path, kind, location):
    make_key(tmp_path / "ca")
    make_key(servers.key, kind)  # No longer the authorized one.
    server = servers.start("node", f"TrustedUserCAKeys {tmp_path}/ca.pub")
    assert "was refused" in capture_connect_error(connect(), server.host).reason

    run_ssh_keygen("-s", tmp_path / "ca", "-I", "id", "-n", servers.user, f"{servers.key}.pub")
    if "named" in location:
        moved = (tmp_path / f"{servers.key.name}-cert.pub").rename(tmp_path / "certificate")
        configure(f"CertificateFile {moved}")
    if "agent" in location:
        configure(f"IdentityAgent {agent(servers.key)}", "IdentityFile /absent", keys=False)
    assert can_connect(connect(), server.host)
    assert can_openssh_connect(servers, "node")
