"""The hook through which a conftest.py or another package extends pytest-fabric."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: "Registry") -> None:
    """Add collectors, workloads, network providers, backends or suites to `registry`."""
