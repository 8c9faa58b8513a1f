"""Formats an nccl-tests launch for `pytest-fabric show`."""

from pytest_fabric.workloads.collectives.plan import MeasurementSpec


def get_display_program(step: MeasurementSpec) -> str:
    """Return the nccl-tests program's path for `show`, which cannot look it up on a node."""
    return "/".join(filter(None, (step.group.nccl.programs, f"{step.collective}_perf")))
