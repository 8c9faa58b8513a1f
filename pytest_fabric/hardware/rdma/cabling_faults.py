"""Faults of the fabric's cabling."""

import json
from pathlib import Path

from pytest_fabric.hardware.rdma.simulate_cabling import DOWN_UPLINK, SLOW_UPLINK, SWAPPED
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import SimulatedMachine

PLAN_PATH = Path(__file__).with_name("cabling-plan.csv")  # For gpu[01-04] of crusoe-a100.
_CABLING_YAML = "cabling: {}"
_PLAN_YAML = json.dumps({"cabling": {"plan": str(PLAN_PATH)}})


@register_fault("rails-crossed", "cabling.rails", target_defaults=_CABLING_YAML)
def inject_rails_crossed(machine: SimulatedMachine, port: str) -> None:
    """A port and the preceding port are connected to each other's leaf switch."""
    machine.latent_faults[SWAPPED] = port


@register_fault("cables-swapped", "cabling.plan", target_defaults=_PLAN_YAML)
def inject_cables_swapped(machine: SimulatedMachine, port: str) -> None:
    """The cables of a port and the preceding port are swapped, contrary to the plan."""
    inject_rails_crossed(machine, port)


@register_fault("uplink-narrow", "cabling.switch_links", target_defaults=_CABLING_YAML)
def inject_uplink_narrow(machine: SimulatedMachine, port: str) -> None:
    """A link from a port's leaf switch to the spine has one lane. No node is faulty."""
    machine.latent_faults[SLOW_UPLINK] = port


@register_fault("uplink-down", "cabling.switch_plan", target_defaults=_PLAN_YAML)
def inject_uplink_down(machine: SimulatedMachine, port: str) -> None:
    """A planned link from a port's leaf switch to the spine is down. No node is faulty."""
    machine.latent_faults[DOWN_UPLINK] = port
