"""Parses the devices that an NCCL topology file describes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from pytest_fabric.hardware.pci.parse_topology_xml import (
    TopologyError,
    XmlElement,
    parse_system_element,
)

__all__ = ["NcclTopology", "TopologyEntry", "TopologyError", "parse_topology"]

TopologyEntryKind = Literal["gpu", "nic", "other"]

_KIND_BY_CLASS: dict[str, TopologyEntryKind] = {"0x03": "gpu", "0x12": "gpu", "0x02": "nic"}
_BRIDGE_CLASS = "0x0604"
_C2C_DEVICE_IDS = {0x2342, 0x2348, 0x2941, 0x31C2}  # GH200 (two models), GB200, GB300
_VIRTUAL_DOMAIN = "ffff:"
# NCCL fills in every other attribute from the node.
_REQUIRED_ATTRIBUTES = {
    "cpu": ("numaid",),
    "pci": ("busid",),
    "nvlink": ("count", "tclass"),
    "c2c": ("count", "bw"),
    "pcilink": ("target",),
}
_C_INTEGER = re.compile(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]+))")


@dataclass(frozen=True)
class TopologyEntry:
    busid: str  # Not normalized, since NCCL compares it as a string.
    kind: TopologyEntryKind
    numa: int | None  # None if numaid is -1.
    bridges: tuple[str, ...]  # Outermost first.
    line: int
    link_speed: str | None
    pci_class: str | None = None
    nets: tuple[str, ...] = ()  # Names of its <net> elements, one for each port.
    has_c2c: bool = False  # A GPU that is attached to its Grace CPU by NVLink-C2C.

    @property
    def is_untyped(self) -> bool:
        """Whether the entry has no class, so that NCCL reads the device type from sysfs."""
        return self.kind == "other" and self.pci_class is None


@dataclass(frozen=True)
class NcclTopology:
    devices: tuple[TopologyEntry, ...]
    bridges: tuple[TopologyEntry, ...]
    numa_ids: tuple[int, ...]  # One for each <cpu>.
    is_for_rccl: bool = False  # RCCL is AMD's fork of NCCL. NCCL rejects its files.

    @property
    def gpus(self) -> tuple[TopologyEntry, ...]:
        return tuple(entry for entry in self.devices if entry.kind == "gpu")

    @property
    def nics(self) -> tuple[TopologyEntry, ...]:
        return tuple(entry for entry in self.devices if entry.kind == "nic")


@lru_cache(maxsize=64)
def parse_topology(text: str) -> NcclTopology:
    """Parse `text` as NCCL does. It must be the unmodified file, with any byte order mark."""
    system = parse_system_element(text)
    elements = list(system.iterate_descendants())
    has_amd_gpus = any("gcn" in element.attributes for element in elements if element.name == "gpu")
    is_for_rccl = has_amd_gpus and system.attributes.get("version") == "2"
    if not is_for_rccl:
        _check_version(system)
    for element in elements:
        for attribute in _REQUIRED_ATTRIBUTES.get(element.name, ()):
            if attribute not in element.attributes:
                raise TopologyError(element.line, f"<{element.name}> has no {attribute}")
    numa_ids = tuple(_parse_c_integer(cpu.attributes["numaid"]) for cpu in system.children)
    entries = [
        item
        for cpu, numa in zip(system.children, numa_ids, strict=True)
        for item in _iterate_entries(cpu, numa if numa >= 0 else None, ())
    ]
    return NcclTopology(
        devices=tuple(entry for entry, is_bridge in entries if not is_bridge),
        bridges=tuple(entry for entry, is_bridge in entries if is_bridge),
        numa_ids=numa_ids,
        is_for_rccl=is_for_rccl,
    )


def _check_version(system: XmlElement) -> None:
    version = system.attributes.get("version")
    if version is None:
        raise TopologyError(system.line, "<system> has no version")
    if _parse_c_integer(version) != 1:
        hint = " (version 2 is for AMD's RCCL)" if version == "2" else ""
        raise TopologyError(system.line, f"the version is {version!r}, and NCCL needs 1{hint}")


def _iterate_entries(
    parent: XmlElement, numa: int | None, bridges: tuple[str, ...]
) -> Iterator[tuple[TopologyEntry, bool]]:
    """Yield each <pci> descendant of `parent`, and whether it is a bridge."""
    for pci in parent.find_children("pci"):
        entry = _parse_entry(pci, numa, bridges)
        has_children = bool(pci.find_children("pci"))
        if has_children and entry.kind != "other":
            raise TopologyError(pci.line, f"{entry.busid} has child devices but is not a bridge")
        if has_children and entry.is_untyped and entry.busid.startswith(_VIRTUAL_DOMAIN):
            raise TopologyError(pci.line, f"the virtual bridge {entry.busid} has no class")
        yield entry, has_children or (entry.pci_class or "").startswith(_BRIDGE_CLASS)
        yield from _iterate_entries(pci, numa, (*bridges, entry.busid))


def _parse_entry(pci: XmlElement, numa: int | None, bridges: tuple[str, ...]) -> TopologyEntry:
    nets = [net for nic in pci.find_children("nic") for net in nic.children]
    return TopologyEntry(
        busid=pci.attributes["busid"],
        kind=_classify_entry(pci),
        numa=numa,
        bridges=bridges,
        line=pci.line,
        link_speed=pci.attributes.get("link_speed"),
        pci_class=pci.attributes.get("class") or None,
        nets=tuple(net.attributes.get("name", "") for net in nets),
        has_c2c=_has_c2c(pci),
    )


def _has_c2c(pci: XmlElement) -> bool:
    """Detect C2C by <c2c> or by PCI device ID, since NCCL falls back to NVML without <c2c>."""
    if any(gpu.find_children("c2c") for gpu in pci.find_children("gpu")):
        return True
    return (
        _classify_entry(pci) == "gpu"
        and _parse_c_integer(pci.attributes.get("device", "")) in _C2C_DEVICE_IDS
    )


def _classify_entry(pci: XmlElement) -> TopologyEntryKind:
    if pci.find_children("gpu"):
        return "gpu"
    if pci.find_children("nic"):
        return "nic"
    return _KIND_BY_CLASS.get(pci.attributes.get("class", "")[:4], "other")


def _parse_c_integer(text: str) -> int:
    """Parse `text` as NCCL does with strtol, which returns 0 for invalid input."""
    match = _C_INTEGER.match(text)
    if match is None:
        return 0
    sign, hexadecimal, octal, decimal = match.groups()
    return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)
