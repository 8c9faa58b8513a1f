"""The PCI tree of a node."""

from pytest_fabric.core.registry import Registry


def pytest_fabric_register(registry: Registry) -> None:
    registry.collectors.add("pci", f"{__name__}.collect:PCI_COLLECTOR")
