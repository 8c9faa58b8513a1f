"""Reaches nodes through Slurm jobs."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.backends.add("slurm", "pytest_fabric.backends.slurm.backend:BACKEND")
