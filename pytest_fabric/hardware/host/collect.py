"""The collectors for the operating system, network, kernel log, drives and BMC."""

from shlex import quote

from pytest_fabric.config.expect import resolve_setting_path
from pytest_fabric.config.group import Group
from pytest_fabric.hardware.collector import (
    Sections,
    build_commands_spec,
    build_directory_spec,
    build_files_spec,
)
from pytest_fabric.hardware.host import simulate
from pytest_fabric.hardware.host.kernel_messages import RELEVANT_RECORD_PATTERN
from pytest_fabric.hardware.host.parse import HostSystem, NetworkInterface, NvmeDrive, parse_drives
from pytest_fabric.hardware.host.parse_ipmi import BmcReadings
from pytest_fabric.hardware.host.parse_kernel_ring import KernelRing, parse_kernel_ring
from pytest_fabric.hardware.snapshot import NodeSnapshot
from pytest_fabric.simulator.machine import SimulatedMachine

KERNEL_LOG_SPEC = {"read": "kernel", "pattern": RELEVANT_RECORD_PATTERN}
_SMART_LOG_SCRIPT = (
    'cd /sys/class/nvme && for drive in *; do [ "$(cat "$drive/transport")" = pcie ] '
    '|| continue; echo "== $drive"; nvme smart-log -o json "/dev/$drive" || exit; done'
)
_IPMI_SCRIPTS = {
    "ipmitool sdr": "ipmitool sdr elist",
    "ipmitool sel": "TZ=UTC ipmitool sel elist 2>&1",
}


class HostCollector:
    """Reads /proc and /sys, and the settings, services, packages and mounts of the target."""

    def build_sections(self, group: Group) -> Sections:
        expect = group.expect
        modules = ["nvidia_peermem", "nv_peer_mem", *(expect.modules or ())]
        scripts = {
            f"service {unit}": f"systemctl is-active {quote(unit)}"
            for unit in expect.services or ()
        }
        for name in expect.packages or ():
            scripts[f"package {name}"] = (
                f"if command -v dpkg-query >/dev/null; then dpkg-query -W -f "
                f"'${{db:Status-Status}} ${{Version}}\\n' {quote(name)}; "
                f"else rpm -q --qf 'installed %{{VERSION}}-%{{RELEASE}}\\n' {quote(name)}; fi"
            )
        mount_paths = ("/", *(expect.mounts or ()))
        return {
            "host": {"read": "host", "modules": [name.replace("-", "_") for name in modules]},
            "processes": {"read": "processes", "names": []},
            "zfs": build_directory_spec("/proc/spl/kstat/zfs", "state"),
            "files": build_files_spec(map(resolve_setting_path, expect.settings or ())),
            "commands": build_commands_spec(scripts),
            **{f"mount {path}": {"read": "mount", "path": path} for path in mount_paths},
        }

    def parse(self, node: NodeSnapshot) -> HostSystem:
        return HostSystem(node.get_section("host", "/proc and /sys"))

    def simulate(self, machine: SimulatedMachine) -> None:
        simulate.add_system(machine)


class NetworkCollector:
    """Reads the network interfaces, and pings the hosts of `expect.ping`."""

    def build_sections(self, group: Group) -> Sections:
        hosts = group.expect.ping or ()
        scripts = {f"ping {host}": f"ping -n -q -c 3 -i 0.2 -W 2 {quote(host)}" for host in hosts}
        return {"network": {"read": "network"}, "commands": build_commands_spec(scripts)}

    def parse(self, node: NodeSnapshot) -> dict[str, NetworkInterface]:
        section = node.get_section("network", "the network interfaces")
        return {name: NetworkInterface(name, section.get_section(name)) for name in section.raw}

    def simulate(self, machine: SimulatedMachine) -> None:
        simulate.add_network(machine)


class KernelLogCollector:
    """Reads the hardware-related records of /dev/kmsg."""

    def build_sections(self, group: Group) -> Sections:
        return {"kernel": KERNEL_LOG_SPEC}

    def parse(self, node: NodeSnapshot) -> KernelRing:
        return parse_kernel_ring(node.get_section("kernel", "the kernel log"))

    def simulate(self, machine: SimulatedMachine) -> None:
        """Add nothing: the log of a healthy node has no hardware-related record."""


class NvmeCollector:
    """Reads the NVMe controllers from sysfs and, with `tools.smart`, their SMART logs."""

    def build_sections(self, group: Group) -> Sections:
        patterns = ("serial", "state", "transport", "nvme*/size")
        sections = {"nvme": build_directory_spec("/sys/class/nvme", *patterns)}
        if group.expect.tools.smart:
            scripts = {"nvme smart-log": _SMART_LOG_SCRIPT}
            sections["tools"] = build_commands_spec(scripts, root=True)
        return sections

    def parse(self, node: NodeSnapshot) -> list[NvmeDrive]:
        return parse_drives(node.get_section("nvme", "the NVMe drives"))

    def simulate(self, machine: SimulatedMachine) -> None:
        simulate.add_drives(machine)


class BmcCollector:
    """Reads the BMC's sensors and System Event Log, with `tools.ipmi`."""

    def build_sections(self, group: Group) -> Sections:
        if not group.expect.tools.ipmi:
            return {}
        return {"tools": build_commands_spec(_IPMI_SCRIPTS, root=True)}

    def parse(self, node: NodeSnapshot) -> BmcReadings:
        return BmcReadings(node.get_section("tools", "the output of vendor tools"))

    def simulate(self, machine: SimulatedMachine) -> None:
        if machine.group.expect.tools.ipmi:
            simulate.add_bmc(machine)


HOST_COLLECTOR = HostCollector()
NETWORK_COLLECTOR = NetworkCollector()
KERNEL_LOG_COLLECTOR = KernelLogCollector()
NVME_COLLECTOR = NvmeCollector()
BMC_COLLECTOR = BmcCollector()
