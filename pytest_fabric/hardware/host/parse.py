"""Parses a node's /proc and /sys readings: system, file systems, drives and interfaces."""

import re
from dataclasses import dataclass

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.patterns import match_all_items, match_reading
from pytest_fabric.core.raw_data import RawData
from pytest_fabric.core.requests import Response

_HUGE_PAGE_ORDER = 9
_ZONE = re.compile(r"Node \d+, zone +\w+((?: +\d{1,15}){10,20}) *")
_UNLIMITED = -1
_CAP_IPC_LOCK = 1 << 14
_HYPERVISORS = re.compile(
    r"KVM|QEMU|Virtual Machine|Compute Engine|Cloud Hypervisor|OpenStack|VMware"
)


@dataclass(frozen=True)
class HostSystem:
    readings: RawData

    @property
    def hostname(self) -> str:
        return self.readings.get_text("hostname")

    @property
    def boot_id(self) -> str:
        return match_reading(self.readings, "/proc/sys/kernel/random/boot_id", r"[\w-]+")[0]

    @property
    def os(self) -> str:
        return self._search_file("/etc/os-release", r"^PRETTY_NAME=[\"']?([^\"'\n]+)")

    @property
    def kernel(self) -> str:
        return self.readings.get_text("kernel")

    @property
    def bios(self) -> str:
        return self.readings.get_text("/sys/class/dmi/id/bios_version")

    @property
    def uptime_seconds(self) -> float:
        return float(self._search_file("/proc/uptime", r"^(\d{1,9}\.\d+) "))

    @property
    def is_virtual(self) -> bool:
        product = self.readings.raw.get("/sys/class/dmi/id/product_name")
        # Arm has no hypervisor CPU flag.
        is_hypervisor_product = (
            isinstance(product, str) and _HYPERVISORS.search(product) is not None
        )
        return self.readings.get("hypervisor", bool) or is_hypervisor_product

    @property
    def cpu_model(self) -> str:
        return self.readings.get_text("cpu")

    @property
    def cpus(self) -> int:
        return self._count_list_entries("/sys/devices/system/cpu/online")

    @property
    def numa_nodes(self) -> int:
        return self._count_list_entries("/sys/devices/system/node/has_cpu")

    @property
    def governors(self) -> list[str]:
        return self.readings.get_list("governors", str)

    @property
    def clocksource(self) -> str:
        return self.readings.get_text(
            "/sys/devices/system/clocksource/clocksource0/current_clocksource"
        )

    @property
    def memory_bytes(self) -> int:
        return int(self._search_file("/proc/meminfo", r"^MemTotal:\s+(\d{1,15}) kB")) << 10

    @property
    def swap_bytes(self) -> int:
        return int(self._search_file("/proc/meminfo", r"^SwapTotal:\s+(\d{1,15}) kB")) << 10

    @property
    def fragmentation_percent(self) -> float:
        lines = self.readings.get_text("/proc/buddyinfo").splitlines()
        zones = [_ZONE.fullmatch(line) for line in lines]
        blocks = [
            (order, int(block_count) << order)
            for zone in filter(None, zones)
            for order, block_count in enumerate(zone[1].split())
        ]
        free_pages = sum(pages for _, pages in blocks)
        if not (free_pages and all(zones)):
            raise self.readings.make_invalid_error("/proc/buddyinfo")
        return 100 * sum(pages for order, pages in blocks if order < _HUGE_PAGE_ORDER) / free_pages

    @property
    def boot_flags(self) -> list[str]:
        return self.readings.get_text("/proc/cmdline").split()

    def has_module(self, name: str) -> bool:
        return self.readings.get_section("modules").get(name.replace("-", "_"), bool)

    @property
    def gpu_iommu_domains(self) -> list[str]:
        """The IOMMU domain types: "identity" is passthrough, "DMA" or "DMA-FQ" translation."""
        return match_all_items(
            self.readings, "iommu", r"identity|DMA(-FQ)?|blocked|unmanaged|unknown"
        )

    @property
    def locked_memory_bytes(self) -> int | None:
        """The memlock limit, or None if it is unlimited."""
        limit = self.readings.get("memlock", int, _UNLIMITED)
        exempt = self.readings.get_integer("capabilities", 16) & _CAP_IPC_LOCK
        return None if limit == _UNLIMITED or exempt else limit

    @property
    def ofed(self) -> str | None:
        """The OFED version, or None for the inbox driver (no version, or 5.0-0)."""
        path = "/sys/module/mlx5_core/version"
        version = None if self.readings.is_absent(path) else self._search_file(path, r"\A(\d\S*)\Z")
        return None if version == "5.0-0" else version

    def _search_file(self, path: str, pattern: str) -> str:
        if match := re.search(pattern, self.readings.get_text(path), re.M):
            return match[1]
        raise self.readings.make_invalid_error(path)

    def _count_list_entries(self, path: str) -> int:
        ranges = self._search_file(path, r"\A(\d{1,6}(?:[-,]\d{1,6})*)\Z").split(",")
        return sum(
            int(index_range.split("-")[-1]) - int(index_range.split("-")[0]) + 1
            for index_range in ranges
        )


@dataclass(frozen=True)
class ClockOffset:
    """The bounds of a node's clock offset from the controller, given the network latency."""

    min_seconds: float
    max_seconds: float


def parse_clock_offset(response: Response) -> ClockOffset:
    requested_at, received_at, sent_at, completed_at = RawData(response).get_list("clock", float, 4)
    return ClockOffset(min_seconds=sent_at - completed_at, max_seconds=received_at - requested_at)


@dataclass(frozen=True)
class MountedFilesystem:
    type: str | None  # None if the directory is not a mount point.
    writable: bool
    size_bytes: int
    free_bytes: int


def parse_filesystem(readings: RawData) -> MountedFilesystem:
    unmounted = readings.raw.get("entry", "missing") is None
    filesystem_type, options = (None, "rw") if unmounted else readings.get_list("entry", str, 2)
    mode = options.partition(",")[0]
    if mode not in ("rw", "ro"):
        raise readings.make_invalid_error("entry")
    return MountedFilesystem(
        filesystem_type, mode == "rw", readings.get("size", int), readings.get("free", int)
    )


@dataclass(frozen=True)
class NvmeDrive:
    name: str
    identity: str
    state: str
    size_bytes: int


def parse_drives(readings: RawData) -> list[NvmeDrive]:
    """Return the NVMe controllers on the PCI bus, excluding NVMe over Fabrics."""
    drives = []
    for name in readings.raw:
        drive = readings.get_section(name)
        if match_reading(drive, "transport", r"[\w-]+")[0] == "pcie":
            sectors = sum(drive.get_integer(key) for key in drive.raw if key.endswith("/size"))
            identity = f"serial {drive.raw.get('serial')}"
            state = match_reading(drive, "state", r"[\w ()-]+")[0]
            drives.append(NvmeDrive(name, identity, state, sectors * 512))
    return drives


@dataclass(frozen=True)
class NetworkInterface:
    name: str
    readings: RawData

    @property
    def is_up(self) -> bool:
        # Loopback and some virtual drivers always report "unknown".
        return self.readings.get_text("operstate") in ("up", "unknown")

    @property
    def has_address(self) -> bool:
        return self.ipv4 is not None or self.readings.get("ipv6", bool)

    @property
    def ipv4(self) -> str | None:
        if self.readings.raw.get("ipv4", "") is None:
            return None
        return match_reading(self.readings, "ipv4", r"\d+(\.\d+){3}")[0]

    @property
    def mtu(self) -> int:
        return self.readings.get_integer("mtu")

    @property
    def rate_gbps(self) -> float:
        if (megabits := self.readings.get_integer("speed", minimum=-1)) <= 0:
            raise Unknown("the driver reports no speed", "Remove its rate from the target.")
        return megabits / 1000

    @property
    def lower_interfaces(self) -> list[str]:
        """The members of a bond, or the parent of a VLAN."""
        return self.readings.get_list("legs", str)


def parse_round_trip_ms(ping_output: str) -> float:
    """Return the minimum round-trip time, since the first reply includes ARP resolution."""
    if match := re.search(r"min/avg/max\S* = (\d{1,9}\.\d+)/", ping_output):
        return float(match[1])
    raise Unknown("ping printed no round-trip times")
