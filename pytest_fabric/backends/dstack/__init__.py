"""Reaches nodes through a dstack task."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.backends.add("dstack", "pytest_fabric.backends.dstack.backend:BACKEND")
