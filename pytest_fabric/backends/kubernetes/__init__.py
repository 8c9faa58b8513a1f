"""Reaches nodes through Kubernetes pods."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.backends.add("kubernetes", "pytest_fabric.backends.kubernetes.backend:BACKEND")
