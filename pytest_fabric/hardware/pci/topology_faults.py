"""Faults of the NCCL topology file."""

import re
from pathlib import PurePosixPath

from pytest_fabric.simulator.expectations import get_expected
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import Raw, SimulatedMachine


def _edit_topology(machine: SimulatedMachine, pattern: str, replacement: str) -> None:
    path = get_expected(machine.group, "topology.file")
    machine.files[path] = re.sub(pattern, replacement, machine.files[path], count=1)


@register_fault("topology-missing", "topology.file", required_keys="topology")
def inject_topology_missing(machine: SimulatedMachine) -> None:
    """The topology file is missing."""
    del machine.files[get_expected(machine.group, "topology.file")]


@register_fault("topology-unreadable", "topology.file", required_keys="topology")
def inject_topology_unreadable(machine: SimulatedMachine) -> None:
    """The topology file has an XML prolog, which NCCL cannot parse."""
    _edit_topology(machine, "^", '<?xml version="1.0"?>\n')


@register_fault("topology-stale", "topology.devices", required_keys="topology")
def inject_topology_stale(machine: SimulatedMachine, gpu: Raw) -> None:
    """The topology file has a GPU at an old address. A matching file is in its directory."""
    path = PurePosixPath(get_expected(machine.group, "topology.file"))
    machine.files[str(path.with_name(f"new-{path.name}"))] = machine.files[str(path)]
    address = machine.get_gpu_address(gpu)
    _edit_topology(machine, re.escape(address), f"00fe{address[4:]}")


@register_fault("topology-wrong-numa", "topology.numa", required_keys="topology")
def inject_topology_wrong_numa(machine: SimulatedMachine, gpu: Raw) -> None:
    """A GPU is on another NUMA node than in the topology file."""
    device = machine.pci[machine.get_gpu_address(gpu)]
    device["numa_node"] = str(1 - int(device["numa_node"]))


@register_fault("topology-nic-far", "topology.locality", required_keys="topology rdma")
def inject_topology_nic_far(machine: SimulatedMachine, port: str) -> None:
    """The topology file lists an adapter under a bridge with no GPU."""
    nic = re.escape(machine.rdma[port]["pci"])
    _edit_topology(machine, rf'(?s)( +<pci busid="{nic}"[^>]*>\n)(.*?</pci>\n)', r"\2\1")


@register_fault("topology-odd", "topology.uniform", required_keys="topology")
def inject_topology_odd(machine: SimulatedMachine) -> None:
    """The topology file pins threads to other CPUs than on the other nodes."""
    _edit_topology(machine, "ffffffff", "0000ffff")
