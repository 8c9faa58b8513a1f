"""Parses the PCI tree: GPUs, adapters, NVSwitches and their upstream bridges."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.patterns import PCI_ADDRESS, match_all_items, match_reading
from pytest_fabric.core.raw_data import RawData

_NVIDIA = "0x10de"
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6, 128.0: 7}


@dataclass(frozen=True)
class PciDevice:
    address: str
    readings: RawData

    @cached_property
    def kind(self) -> str:
        """One of gpu, nvswitch, nic and other. NVIDIA also makes audio functions and bridges."""
        code = self._get_hex("class", 6)
        if code.startswith("0x02"):
            return "nic"
        if code.startswith(("0x03", "0x0680")) and self._get_hex("vendor", 4) == _NVIDIA:
            return "gpu" if code.startswith("0x03") else "nvswitch"
        return "other"

    @cached_property
    def upstream_bridges(self) -> list[str]:
        """The addresses of the upstream bridges, starting at the root port."""
        return match_all_items(self.readings, "above", PCI_ADDRESS)

    @property
    def physical_function(self) -> str:
        """The parent's address for a virtual function, else the device's own."""
        return self.readings.get_text("physfn") if "physfn" in self.readings.raw else self.address

    @property
    def switch(self) -> str | None:
        """The upstream port of the outermost switch above it."""
        return self.upstream_bridges[1] if len(self.upstream_bridges) > 1 else None

    @property
    def numa(self) -> int | None:
        key = "numa_node"
        node = -1 if self.readings.is_absent(key) else self.readings.get_integer(key, minimum=-1)
        return None if node < 0 else node

    @property
    def has_link(self) -> bool:
        """Whether the device reports a link. Virtual functions and emulated devices do not."""
        key = "max_link_width"
        return not self.readings.is_absent(key) and self.width not in (0, 63, 255)

    @property
    def width(self) -> int:
        return self.readings.get_integer("current_link_width")

    @property
    def max_width(self) -> int:
        return self.readings.get_integer("max_link_width")

    @property
    def generation(self) -> int:
        return self._parse_generation("current_link_speed")

    @property
    def max_generation(self) -> int:
        return self._parse_generation("max_link_speed")

    def get_aer_count(self, severity: str) -> int | None:
        """Return the fatal, nonfatal or correctable total since boot, or None without AER."""
        key = f"aer_dev_{severity}"
        if self.readings.is_absent(key):
            return None
        return int(match_reading(self.readings, key, r"TOTAL_ERR_\w+ (\d{1,20})")[1])

    def _get_hex(self, key: str, digits: int) -> str:
        return match_reading(self.readings, key, rf"0x[0-9a-f]{{{digits}}}")[0]

    def _parse_generation(self, key: str) -> int:
        match = re.match(r"(\d+(?:\.\d+)?) GT/s", self.readings.get_text(key))
        if match is None or float(match[1]) not in _GENERATIONS:
            raise self.readings.make_invalid_error(key)
        return _GENERATIONS[float(match[1])]


@dataclass(frozen=True)
class PciLink:
    device: PciDevice  # The downstream end, which reports the link's state.
    port: PciDevice | None  # The upstream end, if it is visible.


@dataclass(frozen=True)
class PciTree:
    devices: Mapping[str, PciDevice]

    def __getitem__(self, address: str) -> PciDevice:
        if address not in self.devices:
            raise Unknown(f"sysfs lists no PCI device {address}")
        return self.devices[address]

    def list_devices(self, kind: str) -> list[PciDevice]:
        return [device for device in self.devices.values() if device.kind == kind]

    def list_links(self, address: str) -> list[PciLink]:
        """Return the links from `address` to its root port. A switch has no internal link."""
        device = self[self[address].physical_function]
        path: list[PciDevice | None] = [
            device,
            *(self[hop] for hop in reversed(device.upstream_bridges)),
        ]
        ends = zip(path[::2], [*path[1::2], None], strict=False)
        return [PciLink(lower, upper) for lower, upper in ends if lower and lower.has_link]


def parse_pci_tree(readings: RawData) -> PciTree:
    if not readings.raw:
        raise Unknown("sysfs lists no GPU or adapter on the PCI bus")
    return PciTree(
        {address: PciDevice(address, readings.get_section(address)) for address in readings.raw}
    )
