"""Parses Koordinator's Device objects and its allocation annotation on a pod."""

import json
from dataclasses import dataclass

from pytest_fabric.backends.kubernetes.parse_objects import (
    ApiObject,
    get_entries,
    get_nested,
    get_text,
)
from pytest_fabric.backends.kubernetes.parse_workloads import Pod
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import RawData

ALLOCATION_ANNOTATION = "scheduling.koordinator.sh/device-allocated"


@dataclass(frozen=True)
class KoordinatorDevice:
    kind: str
    minor: int
    id: str  # A GPU's UUID, or an adapter's PCI address.
    healthy: bool
    address: str  # Empty in early Koordinator versions, like `root`.
    root: str  # Koordinator's pcieID, which is the root complex.
    virtual_functions: tuple[str, ...]


class KoordinatorDeviceList(ApiObject):
    """A Device object, which lists the devices of the node with the same name."""

    def filter_by_kind(self, kind: str) -> list[KoordinatorDevice]:
        return [
            _parse_device(entry)
            for entry in get_entries(self.spec, "devices")
            if get_text(entry, "type") == kind
        ]


def _parse_vf_addresses(vf_group: RawData) -> list[str]:
    return [function.get_text("busID").lower() for function in get_entries(vf_group, "vfs")]


def _parse_device(entry: RawData) -> KoordinatorDevice:
    topology = get_nested(entry, "topology")
    return KoordinatorDevice(
        entry.get_text("type"),
        entry.get_integer("minor"),
        entry.get_text("id"),
        entry.get("health", bool),
        get_text(topology, "busID").lower(),
        get_text(topology, "pcieID"),
        tuple(
            address
            for group in get_entries(entry, "vfGroups")
            for address in _parse_vf_addresses(group)
        ),
    )


@dataclass(frozen=True)
class KoordinatorAllocation:
    gpu_minors: list[int]
    virtual_functions: list[str]


def parse_allocation(pod: Pod) -> KoordinatorAllocation:
    """Parse the allocation annotation of `pod`; the result is empty if there is none."""
    try:
        allocation = RawData(dict(json.loads(pod.get_annotation(ALLOCATION_ANNOTATION) or "{}")))
    except (ValueError, TypeError, RecursionError):
        raise Unknown(
            f"the pod's annotation {ALLOCATION_ANNOTATION} is not a JSON object"
        ) from None
    return KoordinatorAllocation(
        [gpu.get_integer("minor") for gpu in get_entries(allocation, "gpu")],
        [
            vf
            for nic in get_entries(allocation, "rdma")
            for vf in _parse_vf_addresses(get_nested(nic, "extension"))
        ],
    )
