"""Simulates dstack's responses and a task container's view of a node."""

from collections.abc import Mapping

from pytest_fabric.core.requests import Response, SchedulerQuery
from pytest_fabric.simulator.container import enter_container
from pytest_fabric.simulator.machine import SimulatedMachine


def configure_machine(machine: SimulatedMachine) -> None:
    settings = machine.group.settings
    if settings.access.via == "dstack" and settings.dstack:
        enter_container(machine, privileged=settings.dstack.privileged)


def simulate_query(machines: Mapping[str, SimulatedMachine], query: SchedulerQuery) -> Response:
    instances = {
        name: {
            "instance_id": f"simulated-{machine.number}",
            "backend": "simulator",
            "region": "",
            "type": "",
            "hostname": machine.hostname,
        }
        for name, machine in machines.items()
    }
    members = [
        {"name": f"simulated-fleet-{number}", "status": "busy", "hostname": machine.hostname}
        for number, machine in enumerate(machines.values())
    ]
    fleet = {"name": "simulated-fleet", "instances": members}
    return {"task": "simulated-task", "fleet": fleet, "instances": instances}
