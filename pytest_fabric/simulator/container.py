"""Restricts a simulated node to the data that is visible inside a container."""

from pytest_fabric.simulator.machine import SimulatedMachine

_DENIED_READS = {"kernel": "ENOENT", "acs": "EACCES"}


def enter_container(
    machine: SimulatedMachine, *, privileged: bool, sees_processes: bool = False
) -> None:
    if not sees_processes:
        machine.processes.update(sees_all=False, running=[])
    if not privileged:
        machine.read_errors.update(_DENIED_READS)
