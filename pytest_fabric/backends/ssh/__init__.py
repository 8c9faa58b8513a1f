"""Reaches nodes over SSH."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.backends.add("ssh", "pytest_fabric.backends.ssh.backend:BACKEND")
