"""Reads the PCI tree from sysfs."""

import os
import re
import struct
from typing import Any, Dict, List

from pytest_fabric.agent.files import read_file, read_into
from pytest_fabric.agent.protocol import Message

DEVICES = "/sys/bus/pci/devices"
_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_CLASSES = ("0x02", "0x03", "0x0680")  # Network, display and NVSwitch.
_FILES = (
    "class",
    "vendor",
    "device",
    "numa_node",
    "current_link_speed",
    "current_link_width",
    "max_link_speed",
    "max_link_width",
)
_AER_FILES = ("aer_dev_fatal", "aer_dev_nonfatal", "aer_dev_correctable")
_ACS_CAPABILITY = 0x000D
_EXTENDED_SPACE = 0x100


def resolve_pci_path(link: str) -> List[str]:
    """Return the PCI addresses from the root port down to the device at the sysfs `link`."""
    parts = os.path.realpath(link).split("/")
    return [part for part in parts if _ADDRESS.fullmatch(part)]


def _find_upstream_paths() -> Dict[str, List[str]]:
    """Return the upstream bridges of each GPU, NIC and NVSwitch, and of each of those bridges."""
    paths = {}
    for address in sorted(os.listdir(DEVICES)):
        device_class = read_file(f"{DEVICES}/{address}/class")
        if not isinstance(device_class, str) or device_class.startswith(_CLASSES):
            path = resolve_pci_path(f"{DEVICES}/{address}") or [address]
            for depth, hop in enumerate(path):
                paths[hop] = path[:depth]
    return paths


def read_devices(result: Message, spec: Message) -> None:
    for address, upstream in _find_upstream_paths().items():
        directory = f"{DEVICES}/{address}"
        device: Message = {"above": upstream}
        result[address] = device
        if not spec.get("brief"):
            read_into(device, directory, _FILES)
        for name in _AER_FILES:
            counts = read_file(f"{directory}/{name}")
            device[name] = counts.rpartition("\n")[2] if isinstance(counts, str) else counts
        if os.path.exists(f"{directory}/physfn"):
            device["physfn"] = os.path.basename(os.path.realpath(f"{directory}/physfn"))


def read_acs(result: Message, spec: Message) -> None:
    """Read the ACS control register of each switch port, or None if it has no ACS capability."""
    for address in sorted(
        {hop for upstream in _find_upstream_paths().values() for hop in upstream[1:]}
    ):
        with open(f"{DEVICES}/{address}/config", "rb", buffering=0) as config:
            result[address] = _read_acs_control(config.fileno())


def _read_acs_control(config: int) -> Any:
    if os.fstat(config).st_size <= _EXTENDED_SPACE:
        return None
    offset, seen = _EXTENDED_SPACE, set()
    while offset >= _EXTENDED_SPACE and offset not in seen:
        seen.add(offset)
        data = os.pread(config, 8, offset)
        if len(data) < 8:  # Only root can read beyond the first 64 bytes.
            raise PermissionError
        header, _, control = struct.unpack("<IHH", data)
        if header == 0xFFFFFFFF:
            return {"error": "the bridge does not respond: its config space reads all ones"}
        if header & 0xFFFF == _ACS_CAPABILITY:
            return control
        offset = (header >> 20) & 0xFFC
    return None
