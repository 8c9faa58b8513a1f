"""Applies waivers to failed findings. Missing evidence and data corruption are never waived."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from pytest_fabric.config.schema import Waiver
from pytest_fabric.config.target import Target
from pytest_fabric.core.results import Finding
from pytest_fabric.runner.checks import Check, get_shipped_checks


def is_waivable(check: Check | None) -> bool:
    return check is None or "never_waived" not in check.marks


def find_matching_waivers(
    target: Target, check_id: str, node: str | None, finding: Finding
) -> Iterator[Waiver]:
    """Yield the waivers that cover `finding`, whether or not they have expired."""
    check = get_shipped_checks().get(check_id)
    # A waived version or speed also differs from that of the node's peers.
    check_ids = (check_id, check.repeats.get(finding.code) if check else None)
    device = (finding.device or "").lower()
    for waiver, nodes in target.waivers if is_waivable(check) else ():
        matches_node = nodes is None or node in nodes
        waived_device = waiver.device and waiver.device.lower()
        matches_device = waived_device in (None, device, device.removesuffix(":1"))
        if waiver.check in check_ids and matches_node and matches_device:
            yield waiver


def apply_waivers(
    target: Target, day: date, check_id: str, node: str | None, finding: Finding
) -> Finding:
    """Return `finding` as waived if a waiver that is valid on `day` covers it."""
    if finding.severity != "failed" or finding.wrong_data:
        return finding
    for waiver in find_matching_waivers(target, check_id, node, finding):
        if day <= waiver.until:
            note = f"Waived until {waiver.until}: {waiver.reason}"
            return replace(finding, severity="waived", next=note)
    return finding
