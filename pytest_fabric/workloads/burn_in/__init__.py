"""Sustains GPU and fabric load for a configured time."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.workloads.add("burn_in", f"{__name__}.workload:BurnInWorkload")
