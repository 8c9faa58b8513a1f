"""The fixtures of a check."""

from typing import Protocol

import pytest

from pytest_fabric.config.target import Target
from pytest_fabric.core.findings import Findings
from pytest_fabric.core.results import Result
from pytest_fabric.hardware.node import Node
from pytest_fabric.runner.cluster import Cluster


class ProcessRole(Protocol):
    """The controller, or an xdist worker."""

    @property
    def cluster(self) -> Cluster: ...

    def record_result(self, report: pytest.TestReport, result: Result) -> Result: ...


PROCESS_ROLE = pytest.StashKey[ProcessRole]()
FINDINGS = pytest.StashKey[Findings]()


@pytest.fixture(scope="session")
def cluster(pytestconfig: pytest.Config) -> Cluster:
    """All nodes of the run."""
    return pytestconfig.stash[PROCESS_ROLE].cluster


@pytest.fixture(scope="session")
def target(cluster: Cluster) -> Target:
    """The validated target."""
    return cluster.target


@pytest.fixture
def node(request: pytest.FixtureRequest) -> Node:
    """Each node in turn."""
    return request.config.stash[PROCESS_ROLE].cluster.node(request.param)


@pytest.fixture
def findings(request: pytest.FixtureRequest) -> Findings:
    """Collects one finding for each faulty device."""
    collected: Findings = request.node.stash[FINDINGS]
    return collected
