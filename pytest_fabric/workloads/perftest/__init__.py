"""Measures each rail with ib_write_bw."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.workloads.add("perftest", f"{__name__}.workload:PerftestWorkload")
