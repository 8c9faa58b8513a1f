"""The public API for checks of the PCI tree and of NCCL's topology file."""

from pytest_fabric.hardware.pci.parse import PciLink
from pytest_fabric.hardware.pci.parse_topology import TopologyError, parse_topology
from pytest_fabric.hardware.pci.topology_rules import (
    TopologyRule,
    check_devices,
    check_format,
    check_locality,
    check_numa,
    matches_node,
)

__all__ = [
    "PciLink",
    "TopologyError",
    "TopologyRule",
    "check_devices",
    "check_format",
    "check_locality",
    "check_numa",
    "matches_node",
    "parse_topology",
]
