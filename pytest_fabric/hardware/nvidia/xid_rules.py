"""Classifies an Xid or SXid event by its code and its payload. The catalogue is xid.yaml."""

import re
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml

from pytest_fabric.hardware.host.parse_kernel_log import KernelEvent

XidCategory = Literal["hardware", "recoverable", "application", "advisory", "harmless", "unlisted"]

NVLINK5_XIDS = range(144, 151)
RECOVERY_ACTION_XID = 154
_NVLINK_XID = 74
_NVLINK_IGNORABLE_BITS = 1 << 0 | 1 << 23 | 1 << 30  # Of the first register of Xid 74.
_NVLINK_REGISTERS = re.compile(r"link \d+ ?\(((?:0x[0-9a-f]+, ){6}0x[0-9a-f]+)\)", re.IGNORECASE)
_NVLINK5_PAYLOAD = re.compile(r"(?P<unit>\w+) +Nonfatal .*\(0x\w+ (?P<status>0x[0-9a-fA-F]+)[ )]")
_RECOVERY_ACTION = re.compile(r" to 0x[0-9a-f]+ \((?P<action>[^)]+)\)")


@dataclass(frozen=True)
class XidCatalogueEntry:
    meaning: str = "unlisted code"
    category: XidCategory = "unlisted"
    next_step: str = "Find the code in NVIDIA's Xid catalogue, and run dcgmi diag -r 3."
    follows_gpu_loss: bool = True


@cache
def _load_catalogue() -> dict[str, Any]:
    return dict(yaml.safe_load(files(__package__).joinpath("xid.yaml").read_bytes()))


@cache
def get_catalogue_entry(kind: str, code: int | None) -> XidCatalogueEntry:
    for row in _load_catalogue().get(kind, ()):
        if code in row["codes"]:
            next_step = row.get("next", XidCatalogueEntry.next_step)
            return XidCatalogueEntry(row["meaning"], row["class"], next_step, "link" in row)
    return XidCatalogueEntry()


def classify_event(event: KernelEvent) -> XidCatalogueEntry:
    """Return the entry for `event.code`, with the category that the event's payload implies."""
    entry = get_catalogue_entry(event.kind, event.code)
    if event.kind == "xid":
        if is_recovery_complete(event) or _is_ignorable_nvlink_error(event):
            return replace(entry, category="harmless")
        if action := _parse_recovery_action(event):
            return replace(entry, meaning=f"{entry.meaning} to {action}")
        if not event.fatal and (category := _classify_nvlink5_error(event)):
            return replace(entry, category=category)
    return replace(entry, category="hardware") if event.fatal else entry


def is_recovery_complete(event: KernelEvent) -> bool:
    return _parse_recovery_action(event) == "None"


def _parse_recovery_action(event: KernelEvent) -> str | None:
    match = _RECOVERY_ACTION.search(event.line) if event.code == RECOVERY_ACTION_XID else None
    return match["action"] if match else None


def _is_ignorable_nvlink_error(event: KernelEvent) -> bool:
    match = _NVLINK_REGISTERS.search(event.line) if event.code == _NVLINK_XID else None
    if match is None:
        return False
    first, *others = (int(register, 16) for register in match[1].split(", "))
    return first != 0 and not first & ~_NVLINK_IGNORABLE_BITS and not any(others)


def _classify_nvlink5_error(event: KernelEvent) -> XidCategory | None:
    match = _NVLINK5_PAYLOAD.search(event.line) if event.code in NVLINK5_XIDS else None
    if match is None or not (status := int(match["status"], 16)):
        return None
    for row in _load_catalogue()["nvlink5"]:
        if match["unit"].startswith(row["unit"]) and not status & ~row["mask"]:
            category: XidCategory = row["class"]
            return category
    return None
