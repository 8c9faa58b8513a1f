"""Simulated faults of a dstack task's container."""

from pytest_fabric.hardware.pci.topology_faults import (
    inject_topology_missing,
    inject_topology_stale,
)
from pytest_fabric.hardware.rdma.hpcx_faults import inject_hpcx_missing
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import Raw, SimulatedMachine

VMS, KUBERNETES = "crusoe-a100-dstack", "crusoe-a100-kubernetes"


@register_fault("dstack-hpcx-volume-empty", "hpcx.loads", target=VMS, required_keys="hpcx")
def inject_dstack_hpcx_volume_empty(machine: SimulatedMachine) -> None:
    """The instance has no HPC-X, so dstack mounts an empty directory instead."""
    inject_hpcx_missing(machine)


@register_fault(
    "dstack-topology-volume-missing", "topology.file", target=VMS, required_keys="topology"
)
def inject_dstack_topology_volume_missing(machine: SimulatedMachine) -> None:
    """The instance volume with the topology files is not mounted."""
    inject_topology_missing(machine)


@register_fault("dstack-no-rdma-devices", "rdma.devices", target=KUBERNETES, required_keys="rdma")
def inject_dstack_no_rdma_devices(machine: SimulatedMachine) -> None:
    """The task's pod has no RDMA devices, which can happen if it is unprivileged."""
    machine.rdma.clear()


@register_fault(
    "dstack-download-stale", "topology.devices", target=KUBERNETES, required_keys="topology"
)
def inject_dstack_download_stale(machine: SimulatedMachine, gpu: Raw) -> None:
    """The topology file that the task downloaded has a GPU at another address."""
    inject_topology_stale(machine, gpu)
