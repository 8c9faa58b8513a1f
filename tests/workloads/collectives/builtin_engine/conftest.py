import pytest

from tests.lab import sshd
from tests.lab.common import describe_missing_programs
from tests.workloads.collectives.builtin_engine.harness import EngineHarness


@pytest.fixture(scope="package")
def harness(tmp_path_factory):
    if reason := sshd.get_skip_reason() or describe_missing_programs("gcc"):
        pytest.skip(reason)
    directory = tmp_path_factory.mktemp("engine")
    with sshd.SshServers(directory) as servers:
        yield EngineHarness(directory, servers)
