"""An example plugin that adds a collector, a workload and a backend to pytest-gpu-fabric."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:  # Every pytest run imports this file, so it imports nothing slow.
    from pytest_fabric.cluster.extensions import Registry


@pytest.hookimpl
def pytest_fabric_register(registry: "Registry") -> None:
    registry.collectors.add("hugepages", "fabric_site_plugin.collector:COLLECTOR")
    registry.workloads.add("hashing", "fabric_site_plugin.workload:HashingWorkload")
    registry.backends.add("prefix", "fabric_site_plugin.backend:BACKEND")
    registry.suites += sorted(Path(__file__).with_name("suites").glob("test_*.py"))
