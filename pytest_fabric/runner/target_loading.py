"""Loads a target, with the validation that depends on checks, workloads and backends."""

from pytest_fabric.backends.selection import list_active_backends
from pytest_fabric.config.document import Document
from pytest_fabric.config.fabric import validate_fabric
from pytest_fabric.config.loader import load_target
from pytest_fabric.config.nodes import parse_host_expressions
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError
from pytest_fabric.runner.requirements import apply_required_level
from pytest_fabric.workloads.collectives.plan import validate_plan

EXAMPLE_NODES = "gpu[01-04]"


def open_target(name: str, defaults: Document | None = None) -> Target:
    target = apply_required_level(load_target(name, defaults))
    for backend in list_active_backends(target):
        backend.validate_target(target)
    validate_fabric(target)
    groups = {target.default_group, *target.named_groups.values()}
    for group in groups:
        validate_plan(group)
    tests = target.settings.nccl.tests
    if any(test.has_thresholds for test in tests) and all(
        g.uses_mig for g in target.groups or groups
    ):
        raise target.document.make_error(
            ("nccl", "tests"), "NCCL does not run on MIG, so no threshold can be met"
        )
    for path in target.settings.suites:
        if not path.exists():
            raise target.document.make_error(("suites",), f"there is no {path}")
    return target


def select_nodes(target: Target, expression: str, option: str) -> Target:
    try:
        return target.select_hosts(parse_host_expressions([expression]))
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
