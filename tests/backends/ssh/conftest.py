import contextlib
import logging
import os
import subprocess

import pytest

from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.config.schema import AccessConfig
from tests.lab import sshd
from tests.lab.common import wait_until


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/sh")
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    yield
    assert [
        record for record in caplog.get_records("call") if record.levelno >= logging.WARNING
    ] == []


@pytest.fixture
def servers(tmp_path):
    if reason := sshd.get_skip_reason():
        pytest.skip(reason)
    with sshd.SshServers(tmp_path) as started:
        yield started


@pytest.fixture
def node(servers):
    return servers.start("node")


@pytest.fixture
def configure(servers):
    """Return a function that prepends lines to ssh_config. `keys=False` removes IdentityFile."""

    def prepend(*lines, keys=True):
        old = servers.ssh_config.read_text().splitlines()
        retained = [line for line in old if keys or not line.startswith("IdentityFile")]
        servers.ssh_config.write_text("\n".join([*lines, "Host *", *retained, ""]))

    return prepend


@pytest.fixture
def connect(servers):
    """Return a function that creates a transport from `access` settings."""
    with contextlib.ExitStack() as stack:

        def create_transport(**settings):
            access = AccessConfig(**{"ssh_config": servers.ssh_config, **settings})
            return stack.enter_context(contextlib.closing(SshTransport(access)))

        yield create_transport


@pytest.fixture
def agent(tmp_path):
    """Return a function that loads key files into a real ssh-agent and returns its socket."""
    path = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as process:
        wait_until(path.exists, "ssh-agent")

        def add(*keys):
            environment = os.environ | {"SSH_AUTH_SOCK": str(path)}
            subprocess.run(["ssh-add", "-q", *keys], env=environment, check=True)
            return path

        yield add
        process.terminate()
