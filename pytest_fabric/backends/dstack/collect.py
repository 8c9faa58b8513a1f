"""Records the dstack instance of each node, and describes it in the report."""

from collections.abc import Iterator

from pydantic import ValidationError

from pytest_fabric.backends.dstack.parse import INSTANCES_QUERY, TaskPlacement
from pytest_fabric.backends.dstack.task_config import get_dstack_config, uses_dstack
from pytest_fabric.config.target import Target
from pytest_fabric.core.hostlist import fold
from pytest_fabric.evidence.journal import Journal
from pytest_fabric.evidence.recorder import Evidence


def run_initial_queries(target: Target, evidence: Evidence) -> None:
    if uses_dstack(target):
        evidence.execute_requests([INSTANCES_QUERY])


def _read_placement(journal: Journal) -> TaskPlacement | None:
    try:
        return TaskPlacement.model_validate(journal.find(INSTANCES_QUERY))
    except ValidationError:
        return None


def list_partial_run_reasons(target: Target, journal: Journal) -> Iterator[str]:
    """Yield a note if fleet instances were not tested: dstack avoids the broken ones."""
    if not uses_dstack(target):
        return
    if (placement := _read_placement(journal)) is None or not placement.fleet.instances:
        yield "dstack did not report the nodes' instances, so fleet coverage is unknown."
    elif unused_instances := placement.unused_instances:
        yield f"Partial run: {placement.fleet.name} also has {fold(unused_instances)}."


def list_notes(target: Target, journal: Journal) -> Iterator[str]:
    if (placement := _read_placement(journal)) is None:
        return
    fleet = placement.fleet
    rented = ", which was rented for this run" if get_dstack_config(target).apply_fleet else ""
    yield f"The nodes were probed from inside the task {placement.task}, on {fleet.name}{rented}."
    names = {member.hostname: member.name for member in fleet.members if member.hostname}
    for node, instance in placement.instances.items():
        name = names.get(instance.hostname or "", instance.instance_id)
        details = (
            instance.backend,
            instance.region,
            instance.type,
            f"id {instance.instance_id}",
            instance.internal_ip,
        )
        yield f"{node} was the instance {name} ({', '.join(filter(None, details))})."
