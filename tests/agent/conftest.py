import pytest

from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.rpc.pool import AgentPool
from tests.backends.ssh import conftest as ssh_fixtures

servers = ssh_fixtures.servers


@pytest.fixture
def node_tmp(tmp_path):
    """Return the node's temporary directory."""
    (directory := tmp_path / "node tmp").mkdir()
    return directory


@pytest.fixture
def create_pool(servers, node_tmp):
    """Return a factory of pools for one real sshd named "node"; `options` are sshd_config lines."""
    pools = []

    def start(*options, env=None, **keys):
        server = servers.start("node", *options, env={"TMPDIR": node_tmp, **(env or {})})
        access = AccessConfig(ssh_config=servers.ssh_config, **keys)
        pools.append(AgentPool(SshTransport(access), [server.host], access))
        pools[-1].server = server
        return pools[-1]

    yield start
    for agents in pools:
        agents.close()
