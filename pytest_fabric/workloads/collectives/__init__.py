"""Measures NCCL collectives within and between nodes."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.workloads.add("collectives", f"{__name__}.workload:CollectiveWorkload")
