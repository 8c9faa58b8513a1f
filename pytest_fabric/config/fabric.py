"""Validates the cabling and perftest sections against the rest of a target."""

from collections.abc import Collection

from pytest_fabric.config.group import Group
from pytest_fabric.config.target import Target
from pytest_fabric.hardware.rdma.cabling_plan import read_cabling_plan
from pytest_fabric.hardware.rdma.provider import get_provider


def validate_fabric(target: Target) -> None:
    groups = {target.default_group, *target.named_groups.values()}
    _validate_perftest([group for group in groups if "load.perftest" in group.expectations])
    if cabling := target.settings.cabling:
        links = {group.expect.rdma.link for group in groups if group.expect.rdma}
        if not any(link is None or get_provider(link).has_subnet_manager for link in links):
            raise target.document.make_error(("cabling",), "needs InfiniBand ports in expect.rdma")
        if cabling.plan:
            if not cabling.plan.is_file():
                raise target.document.make_error(
                    ("cabling", "plan"), f"there is no file {cabling.plan}"
                )
            read_cabling_plan(cabling.plan)


def _validate_perftest(groups: Collection[Group]) -> None:
    key = ("load", "perftest")
    if groups and not any(group.ports for group in groups):
        raise next(iter(groups)).document.make_error(key, "needs expect.rdma")
    for group in (group for group in groups if group.ports):
        if "rdma.rate" not in group.expectations:
            raise group.document.make_error(key, "needs expect.rdma.rate, to derive its threshold")
        if group.uses_mig and group.expectations["load.perftest"].value.gpu_memory:
            raise group.document.make_error((*key, "gpu_memory"), "cannot be used with MIG")
