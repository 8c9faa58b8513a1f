"""Simulator faults of the host: OS, CPUs, memory, storage and BMC."""

import time

from pytest_fabric.config.expect import resolve_setting_path
from pytest_fabric.hardware.host.simulate import (
    NVME_DIRECTORY,
    ZFS_DIRECTORY,
    format_buddyinfo,
    format_meminfo,
    simulate_smart_logs,
)
from pytest_fabric.simulator.expectations import get_expected
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import SimulatedMachine, make_command_result


def get_first_expected(machine: SimulatedMachine, key: str) -> str:
    return str(next(iter(get_expected(machine.group, key))))


def get_other_node_number(machine: SimulatedMachine) -> int:
    return 2 if machine.number == 1 else 1


@register_fault("unreachable", "host.reachable")
def inject_unreachable(machine: SimulatedMachine) -> None:
    """The node is unreachable."""
    next_step = "Check that the node is on, and that its network is up."
    machine.probe_error = {
        "error": "no response to the login",
        "next": next_step,
        "unreachable": True,
    }


@register_fault("same-machine", "host.distinct")
def inject_same_machine(machine: SimulatedMachine) -> None:
    """The node's name resolves to the same machine as another node's."""
    machine.host["/proc/sys/kernel/random/boot_id"] = (
        f"{get_other_node_number(machine):08x}-0000-4000-8000-{0:012}"
    )


@register_fault("os-wrong", "host.os", target_defaults="expect: {os: Ubuntu 22.04}")
def inject_os_wrong(machine: SimulatedMachine) -> None:
    """The node has a different OS distribution."""
    machine.host["/etc/os-release"] = 'PRETTY_NAME="CentOS Linux 7 (Core)"'


@register_fault("kernel-old", "host.kernel", target_defaults='expect: {kernel: ">=5.15"}')
def inject_kernel_old(machine: SimulatedMachine) -> None:
    """The node runs an old kernel."""
    machine.host["kernel"] = "3.10.0-1160.el7.x86_64"


@register_fault("kernel-odd", "host.uniform")
def inject_kernel_odd(machine: SimulatedMachine) -> None:
    """The node runs a different kernel build from the other nodes."""
    machine.host["kernel"] += "-custom"


@register_fault("bios-old", "host.bios", target_defaults="expect: {bios: 1.6.7}")
def inject_bios_old(machine: SimulatedMachine) -> None:
    """The node has an old BIOS."""
    machine.host["/sys/class/dmi/id/bios_version"] = "0.9.0"


@register_fault(
    "package-missing", "host.packages", target_defaults='expect: {packages: {rdma-core: ">=39"}}'
)
def inject_package_missing(machine: SimulatedMachine) -> None:
    """A package is not installed."""
    machine.command_results[f"package {get_first_expected(machine, 'packages')}"] = (
        make_command_result("", 1, "no packages found\n")
    )


@register_fault("cpus-offline", "host.cpus", target_defaults="expect: {cpus: {count: 96}}")
def inject_cpus_offline(machine: SimulatedMachine) -> None:
    """Half the CPUs are offline."""
    machine.host["/sys/devices/system/cpu/online"] = (
        f"0-{get_expected(machine.group, 'cpus.count') // 2}"
    )


@register_fault(
    "governor-wrong", "host.governor", target_defaults="expect: {cpus: {governor: performance}}"
)
def inject_governor_wrong(machine: SimulatedMachine) -> None:
    """Some CPUs have a different frequency governor."""
    machine.host["governors"].append("conservative")


@register_fault("dimm-missing", "host.memory", target_defaults="expect: {memory: 960G}")
def inject_dimm_missing(machine: SimulatedMachine) -> None:
    """One DIMM of sixteen is disabled."""
    swap = 8 << 30 if machine.group.expect.swap else 0
    machine.host["/proc/meminfo"] = format_meminfo(
        get_expected(machine.group, "memory") * 0.984 * 15 / 16, swap
    )


@register_fault("swap-wrong", "host.swap", target_defaults="expect: {swap: false}")
def inject_swap_wrong(machine: SimulatedMachine) -> None:
    """The swap state is the opposite of the expected one."""
    swap = 0 if machine.group.expect.swap else 8 << 30
    machine.host["/proc/meminfo"] = format_meminfo(
        get_expected(machine.group, "memory", 2 << 40), swap
    )


@register_fault(
    "memory-fragmented", "host.fragmentation", target_defaults="expect: {max_fragmentation: 80}"
)
def inject_memory_fragmented(machine: SimulatedMachine) -> None:
    """Free memory is all in single pages."""
    machine.host["/proc/buddyinfo"] = format_buddyinfo(900000, 0)


@register_fault(
    "clocksource-slow", "host.clocksource", target_defaults="expect: {clocksource: tsc}"
)
def inject_clocksource_slow(machine: SimulatedMachine) -> None:
    """The kernel has fallen back to the acpi_pm clocksource."""
    machine.host["/sys/devices/system/clocksource/clocksource0/current_clocksource"] = "acpi_pm"


@register_fault("clock-skewed", "host.clock")
def inject_clock_skewed(machine: SimulatedMachine) -> None:
    """The clock skew is two minutes above the maximum."""
    machine.clock_offset = machine.group.expect.clock_skew + 120


@register_fault(
    "setting-wrong",
    "host.settings",
    target_defaults="expect: {settings: {kernel.numa_balancing: 0}}",
)
def inject_setting_wrong(machine: SimulatedMachine) -> None:
    """A kernel setting has a different value."""
    path = resolve_setting_path(get_first_expected(machine, "settings"))
    machine.files[path] = "0\n" if machine.files[path] == "1\n" else "1\n"


@register_fault(
    "boot-flag-missing", "host.boot_flags", target_defaults="expect: {boot_flags: [iommu=pt]}"
)
def inject_boot_flag_missing(machine: SimulatedMachine) -> None:
    """The kernel command line lacks the expected flags."""
    machine.host["/proc/cmdline"] = "root=/dev/vda1"


@register_fault("iommu-translating", "host.iommu", target="dgx-a100")
def inject_iommu_translating(machine: SimulatedMachine) -> None:
    """IOMMU DMA translation is enabled for the GPUs."""
    machine.host["iommu"] = ["DMA-FQ"]


@register_fault("module-missing", "host.modules", target_defaults="expect: {modules: [gdrdrv]}")
def inject_module_missing(machine: SimulatedMachine) -> None:
    """A kernel module is not loaded."""
    machine.host["modules"][get_first_expected(machine, "modules").replace("-", "_")] = False


@register_fault(
    "service-down", "host.services", target_defaults="expect: {services: [nvidia-persistenced]}"
)
def inject_service_down(machine: SimulatedMachine) -> None:
    """A service has failed."""
    machine.command_results[f"service {get_first_expected(machine, 'services')}"] = (
        make_command_result("failed\n", 3)
    )


@register_fault(
    "container-without-gpus",
    "host.container",
    target_defaults="expect: {tools: {container: docker run --rm --gpus all ubuntu nvidia-smi -L}}",
)
def inject_container_without_gpus(machine: SimulatedMachine) -> None:
    """The container runtime cannot provide GPUs."""
    machine.command_results["container"] = make_command_result(
        "", 125, "could not select device driver\n"
    )


@register_fault("task-stuck", "host.stuck_tasks")
def inject_task_stuck(machine: SimulatedMachine) -> None:
    """A process is blocked in uninterruptible sleep."""
    machine.processes["stuck"] = {"4711": "df"}


@register_fault("memlock-low", "host.locked_memory", required_keys="rdma")
def inject_memlock_low(machine: SimulatedMachine) -> None:
    """The memlock limit is 64 KiB."""
    machine.host["memlock"] = 64 << 10


@register_fault("disk-full", "host.disk_space")
def inject_disk_full(machine: SimulatedMachine) -> None:
    """The root file system is full."""
    machine.mounts["/"]["free"] = 0


@register_fault(
    "mount-missing", "host.mounts", target_defaults="expect: {mounts: {/scratch: {type: xfs}}}"
)
def inject_mount_missing(machine: SimulatedMachine) -> None:
    """An expected file system is not mounted."""
    machine.mounts[get_first_expected(machine, "mounts")]["entry"] = None


@register_fault("zfs-degraded", "host.zfs")
def inject_zfs_degraded(machine: SimulatedMachine) -> None:
    """A ZFS pool is degraded."""
    machine.directories[ZFS_DIRECTORY] = {"tank": {"state": "DEGRADED"}}


@register_fault("nvme-missing", "host.nvme", target_defaults="expect: {nvme: {count: 8}}")
def inject_nvme_missing(machine: SimulatedMachine) -> None:
    """An NVMe drive is missing."""
    machine.directories[NVME_DIRECTORY].popitem()


@register_fault("nvme-worn", "host.nvme_health", target_defaults="expect: {tools: {smart: true}}")
def inject_nvme_worn(machine: SimulatedMachine) -> None:
    """An NVMe drive has exceeded its rated endurance."""
    machine.command_results["nvme smart-log"] = simulate_smart_logs(machine, percent_used=104)


@register_fault("host-unanswered", "host.ping", target_defaults="expect: {ping: {storage: 2ms}}")
def inject_host_unanswered(machine: SimulatedMachine) -> None:
    """A host in `expect.ping` does not reply."""
    machine.command_results[f"ping {get_first_expected(machine, 'ping')}"] = make_command_result(
        "3 packets transmitted, 0 received\n", 1
    )


@register_fault("psu-failed", "host.sensors", target_defaults="expect: {tools: {ipmi: true}}")
def inject_psu_failed(machine: SimulatedMachine) -> None:
    """A power supply has failed."""
    row = "PS2 Status       | C9h | ok  | 10.2 | Presence detected, Failure detected\n"
    machine.command_results["ipmitool sdr"]["stdout"] += row


@register_fault(
    "bmc-memory-event", "host.bmc_events", target_defaults="expect: {tools: {ipmi: true}}"
)
def inject_bmc_memory_event(machine: SimulatedMachine) -> None:
    """The BMC logged an uncorrectable memory error an hour ago."""
    timestamp = time.strftime("%m/%d/%Y | %H:%M:%S", time.gmtime(time.time() - 3600))
    machine.command_results["ipmitool sel"] = make_command_result(
        f"  1a | {timestamp} | Memory #0x53 | Uncorrectable ECC | Asserted\n"
    )


@register_fault("dimm-errors", "host.kernel_log")
def inject_dimm_errors(machine: SimulatedMachine) -> None:
    """The kernel has logged an uncorrected memory error."""
    machine.log("EDAC MC0: 1 UE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1)")
