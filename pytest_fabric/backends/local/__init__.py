"""Reaches the machine that runs pytest."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.backends.add("local", "pytest_fabric.backends.local.backend:BACKEND")
