"""NVIDIA GPUs, their driver, NVLink, MIG and DCGM."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.collectors.add("nvidia", f"{__name__}.collect:NVIDIA_COLLECTOR")
