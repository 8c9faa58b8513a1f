"""The severity of kernel messages as history, and when the run observed them."""

import re

import pytest

from pytest_fabric.hardware.host import kernel_rules
from pytest_fabric.hardware.host.kernel_messages import RELEVANT_RECORD_PATTERN
from pytest_fabric.hardware.host.parse_kernel_log import parse_kernel_log
from pytest_fabric.hardware.nvidia.xid_rules import get_catalogue_entry
from tests.hardware.host.test_kernel_rules import format_sxid, format_xid

FAILED, UNKNOWN, WARNING = ["failed"], ["unknown"], ["warning"]
NIC = "mlx5_core 0000:3b:00.0"
FM_ERROR = "[Jan 05 2027 09:14:03] [ERROR] [tid 2210] "
FM_ABORT = FM_ERROR + "No NVSwitches detected, aborting fabric manager"
FM_READY = "Successfully configured all the available NVSwitches to route GPU NVLink traffic."
REBOOT_REQUIRED = "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
RECOVERED = "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
CORRECTED_AER = "nvidia 0000:3b:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer"


def get_severities(*lines):
    """Return the severities as history and during the load, after the agent's filter."""
    events = parse_kernel_log(
        line for line in lines if re.search(RELEVANT_RECORD_PATTERN, line, re.I)
    ).events
    return tuple(
        [finding.severity for finding in rule(events)]
        for rule in (kernel_rules.find_historical_errors, kernel_rules.find_load_errors)
    )


def format_xid_74(first, third=0):
    registers = f"{first:#x}, 0x0, {third:#x}, 0x0, 0x0, 0x0, 0x0"
    return format_xid(74, f"NVLink: fatal error detected on link 3({registers})")


def format_xid_145(unit, status, severity="Nonfatal"):
    return format_xid(
        145, f"{unit} {severity} XC0 i0 Link 00 (0x00000004 {status:#010x} 0x00000000)"
    )


def test_every_code_of_nvidias_catalogue_is_classified():
    categories = {get_catalogue_entry("xid", code).category for code in range(1, 173)}
    assert "unlisted" not in categories


@pytest.mark.parametrize(
    "line",
    [
        *map(format_xid, [61, 109, 151, 155, 157, 161, 167, 168, 169]),
        format_xid(154, REBOOT_REQUIRED),
        format_xid(45, "channel 0x8 caused by previous Xid 149"),
        format_xid(45, "channel 0x8 caused by previous Xid 48"),
        format_xid_74(0x11),
        format_xid_74(0x1, third=0x4),
        format_xid_74(0x0),
        format_xid_74(0x1)[:-12],
        format_xid_145("RLW_REMAP", 0x100, "Fatal"),
        "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1)",
        "NVRM: GPU2 knvlinkDiscoverPostRxDetLinks_GH100: Getting peer0's postRxDetLinkMask failed!",
        "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60",
        "NVRM: nvCheckOkFailedNoLog: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST]",
        "NVRM: _kgspBootGspRm: unexpected WPR2 already up, cannot proceed with booting GSP",
        "NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:",
        "NVRM: GPU 0000:3b:00.0: GPU does not have the necessary power cables connected.",
        "nvidia 0000:3b:00.0: Unable to change power state from D3cold to D0, device inaccessible",
        "nvidia-nvswitch2: Failed to initialize device : -7",
        FM_ABORT,
        FM_ERROR + "failed to find the GPU handle 54 in the multicast team request setup 61.",
        FM_ERROR + "request to query NVSwitch device information from NVSwitch driver failed",
        "nv-fabricmanager[9]: driver interface version 550.1 doesn't match with driver version 5",
        "Kernel panic - not syncing: Fatal exception",
        "BUG: kernel NULL pointer dereference, address: 0000000000000008",
        "general protection fault, probably for non-canonical address 0xdead: 0000 [#1] SMP",
        "Internal error: Oops: 0000000096000004 [#1] SMP",
        "kernel BUG at mm/slub.c:408!",
        "SError Interrupt on CPU3, code 0x00000000be000011",
        "thermal thermal_zone0: acpitz: critical temperature reached",
        "md/raid1:md0: Disk failure on nvme1n1, disabling device.",
    ],
)
def test_hardware_error_always_fails(line):
    assert get_severities(line) == (FAILED, FAILED)


@pytest.mark.parametrize(
    "line",
    [
        *map(format_xid, [8, 63, 70, 92, 94, 160]),
        format_xid(45, "channel 0x8 caused by previous Xid 94"),
        format_xid(
            149, "NETIR_BER_EVENT Nonfatal XC0 i0 Link 00 (0x00000013 0x00000001 0x00000000)"
        ),
        format_xid_145("RLW_RXPIPE", 0x8),
        format_sxid(10004, "Non-fatal"),
        format_sxid(20001, "Non-fatal"),
        f"{NIC}: Port module event[error]: module 0, Cable error",
        f"{NIC}: print_health_info:4:(pid 0): Health issue observed",
        "systemd-networkd[9]: ib0: Lost carrier",
        "nvme nvme0: I/O 12 QID 3 timeout, aborting",
        "watchdog: BUG: soft lockup - CPU#3 stuck for 22s!",
        "rcu: INFO: rcu_sched self-detected stall on CPU",
        "NETDEV WATCHDOG: ens1 (mlx5_core): transmit queue 3 timed out",
        "EDAC MC1: 5000 CE memory read error on DIMM_A1",
    ],
)
def test_recoverable_error_fails_only_during_the_load(line):
    assert get_severities(line) == (WARNING, FAILED)


@pytest.mark.parametrize(
    "line",
    [
        *map(format_xid, [13, 31, 69, 137, 9999]),
        format_xid(45, "channel 0x8 caused by previous Xid 31"),
        format_xid_145("RLW_REMAP", 0x4),
        format_sxid(12028, "Non-fatal"),
    ],
)
def test_error_that_software_can_cause_is_unknown_during_the_load(line):
    assert get_severities(line) == (WARNING, UNKNOWN)


@pytest.mark.parametrize(
    "line", [format_xid(121), format_xid_145("RLW_REMAP", 0x100), CORRECTED_AER]
)
def test_isolated_corrected_error_is_a_warning(line):
    assert get_severities(line) == (WARNING, WARNING)


@pytest.mark.parametrize(("interval_seconds", "expected"), [(1, FAILED), (3600, WARNING)])
def test_corrected_errors_fail_by_rate(interval_seconds, expected):
    lines = [f"[{index * interval_seconds}.000000] {CORRECTED_AER}" for index in range(10)]
    assert get_severities(*lines) == (WARNING, expected)


@pytest.mark.parametrize(
    "line",
    [
        *map(format_xid, [43, 45, 162]),
        format_xid(154, RECOVERED),
        format_xid_74(1 << 0 | 1 << 23 | 1 << 30),
        format_sxid(19049, "Non-fatal"),
        FM_READY,
        "traps: python3[812] general protection fault ip:7f0 sp:7ff error:0 in libc.so.6",
        "Command line: root=/dev/md0 panic=10 oops=panic",
    ],
)
def test_harmless_line_has_no_finding(line):
    assert get_severities(line) == ([], [])


def test_completed_recovery_clears_only_the_history_of_its_gpu():
    required = format_xid(154, REBOOT_REQUIRED)
    assert get_severities(required, format_xid(154, RECOVERED)) == ([], FAILED)
    assert get_severities(format_xid(154, RECOVERED), required) == (FAILED, FAILED)
    assert get_severities(required, format_xid(154, RECOVERED, bus="4c")) == (FAILED, FAILED)


def test_fabric_manager_error_before_a_restart_is_a_warning():
    assert get_severities(FM_ABORT, FM_READY) == (WARNING, FAILED)
    assert get_severities(FM_READY, FM_ABORT) == (FAILED, FAILED)


def test_unclassified_fabric_manager_error_is_unknown():
    assert get_severities(FM_ERROR + "an error of a later release") == (UNKNOWN, UNKNOWN)


def test_driver_message_that_follows_an_xid_adds_no_finding():
    assert get_severities(format_xid(79), "NVRM: GPU lost [NV_ERR_GPU_IS_LOST]") == (FAILED, FAILED)


def test_inspect_evaluates_a_file_as_history(cli, tmp_path):
    path = tmp_path / "dmesg.log"
    path.write_text(format_xid(94))
    assert cli("inspect", "kernel", path).status == 0
