import re
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.host.kernel_messages import RELEVANT_RECORD_PATTERN
from pytest_fabric.hardware.host.parse_kernel_log import parse_kernel_log
from pytest_fabric.hardware.nvidia.parse_driver_module import DriverModule, parse_driver_version
from tests.corpus import list_captures
from tests.text_mutation import corrupted_text, deterministic, list_truncations

ADDRESS = "0000:3b:00.0"
XID = "NVRM: Xid (PCI:0000:3B:00): 79, pid=7, name=train, GPU has fallen off the bus."
NIC = f"mlx5_core {ADDRESS}"
BANNER = "NVRM version: NVIDIA UNIX Open Kernel Module for aarch64  570.1.02  Release Build"

# Each line with the kind, address, code and fatality of its event.
LINES = {
    XID: ("xid", ADDRESS, 79, False),
    "NVRM: Xid (0000:3b:00): 31, pid=7, name=fatal, Ch 08": ("xid", ADDRESS, 31, False),
    "NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 94, Contained": ("xid", ADDRESS, 94, False),
    "NVRM: Xid (PCI:0000:3b:00): 149, NETIR Fatal XC0 i0 Link 2": ("xid", ADDRESS, 149, True),
    "NVRM: Xid (PCI:0000:3b:00): 145, RLW Nonfatal XC0 i0 Link 2": ("xid", ADDRESS, 145, False),
    f"NVRM: GPU {ADDRESS}: GPU has fallen off the bus.": ("gpu-lost", ADDRESS, None, False),
    f"NVRM: GPU {ADDRESS}: RmInitAdapter failed! (0x62:0x40:1)": ("gpu-init", ADDRESS, None, False),
    f"nvidia-nvswitch0: SXid (PCI:{ADDRESS}): 20034, Fatal, Link 3": ("sxid", ADDRESS, 20034, True),
    f"nvidia-nvswitch0: SXid (PCI:{ADDRESS}): 12028, Non-fatal, Link 3": (
        "sxid",
        ADDRESS,
        12028,
        False,
    ),
    f"detected NVSwitch fatal error 20034 on pci bus id 0000{ADDRESS}": (
        "sxid",
        ADDRESS,
        20034,
        True,
    ),
    f"nvidia {ADDRESS}: PCIe Bus Error: severity=Uncorrected (Fatal), type=": (
        "aer",
        ADDRESS,
        None,
        True,
    ),
    f"pcieport 0000:00:01.0: AER: Corrected error received: {ADDRESS}": (
        "aer",
        ADDRESS,
        None,
        False,
    ),
    f"pcieport {ADDRESS}: DPC: containment event, status:0x1f01": ("aer", ADDRESS, None, True),
    f"pci {ADDRESS}: 8.0 Gb/s available PCIe bandwidth, limited by x1": (
        "bandwidth",
        ADDRESS,
        None,
        False,
    ),
    f"{NIC}: poll_health:8:(pid 0): device's health compromised": ("mlx5", ADDRESS, None, False),
    f"{NIC}: poll_health:8:(pid 0): Fatal error 1 detected": ("mlx5", ADDRESS, None, False),
    f"{NIC}: print_health_info:4:(pid 0): Health issue observed": ("mlx5", ADDRESS, None, False),
    f"{NIC}: ALLOC_PD(0x800) timeout. Will cause a leak of a command": (
        "mlx5",
        ADDRESS,
        None,
        False,
    ),
    f"{NIC}: temp_warn:1:(pid 0): High temperature on sensors": ("mlx5", ADDRESS, None, False),
    f"{NIC}: Port module event[error]: module 0, Cable error": ("mlx5", ADDRESS, None, False),
    f"{NIC}: mlx5_cmd_out_err:8: CREATE_QP(0x500) op_mod(0x0) failed": (
        "mlx5",
        ADDRESS,
        None,
        False,
    ),
    "systemd-networkd[9]: ib0: Lost carrier": ("link", None, None, False),
    "mce: [Hardware Error]: Machine check events logged": ("machine-check", None, None, False),
    "mce: [Hardware Error]: CPU 1: Machine Check Exception: 5": ("machine-check", None, None, True),
    "{1}[Hardware Error]: event severity: fatal": ("machine-check", None, None, True),
    "EDAC MC1: 1 CE memory read error on DIMM_A1": ("machine-check", None, None, False),
    "EDAC MC1: 1 UE memory read error on DIMM_A1": ("machine-check", None, None, True),
    "Memory failure: 0x12ab: recovery action for page": ("machine-check", None, None, True),
    "I/O error, dev nvme0n1, sector 8 op 0x0:(READ)": ("disk", None, None, True),
    "nvme nvme0: I/O 12 QID 3 timeout, aborting": ("disk", None, None, False),
    "nvme nvme0: controller is down; will reset": ("disk", None, None, True),
    "EXT4-fs error (device md0): ext4_lookup:1: bad inode": ("disk", None, None, True),
    "XFS (md0): Corruption detected. Unmount and run xfs_repair": ("disk", None, None, True),
    "INFO: task train:7 blocked for more than 120 seconds.": ("hung-task", None, None, False),
    "watchdog: BUG: soft lockup - CPU#3 stuck for 22s!": ("lockup", None, None, False),
    "NMI watchdog: Watchdog detected hard LOCKUP on cpu 3": ("lockup", None, None, True),
}
BENIGN_LINES = [
    "acpi PNP0A08:00: _OSC: platform does not support [AER DPC]",
    "pcieport 0000:00:01.0: AER: enabled with IRQ 25",
    "I/O error, dev loop3, sector 0 op 0x0:(READ)",
    "systemd-networkd[9]: veth12ab: Lost carrier",
    "r8169 0000:02:00.0 eth0: RTL8168h/8111h, XID 541, IRQ 130",
    f"{NIC} ens1: Link down",
]


@pytest.mark.parametrize(("line", "expected"), LINES.items())
def test_a_line_gives_its_event_and_passes_the_filter(line, expected):
    (event,) = parse_kernel_log([line]).events
    assert (event.kind, event.address, event.code, event.fatal) == expected
    assert re.search(RELEVANT_RECORD_PATTERN, f"3,1,5,-;{line}", re.IGNORECASE)


def test_benign_lines_have_no_event():
    assert parse_kernel_log(BENIGN_LINES).events == ()


@pytest.mark.parametrize(
    ("prefix", "uptime"),
    [
        ("4,812,93500000,-;", 93.5),
        ("4,812,93500000,-,caller=T7;", 93.5),
        ("[   93.500000] ", 93.5),
        ("<4>[   93.500000] ", 93.5),
        ("\ufeff\x1b[32m[   93.500000] \x1b[0m", 93.5),
        ("[   93.500000 <    0.000012>] ", 93.5),
        ("[Mon Mar  2 10:00:00 2026] ", None),
        ("[Mar 2 10:00] ", None),
        ("kern  :warn  : 2026-03-02T10:00:00,000000+00:00 ", None),
        ("2026-03-02T10:00:00+0000 gpu01 kernel: ", None),
        ("Mar  2 10:00:00 gpu01 kernel: [   93.500000] ", 93.5),
    ],
)
def test_log_formats_are_parsed(prefix, uptime):
    (event,) = parse_kernel_log([f"{prefix}{XID}\r\n"]).events
    assert (event.address, event.code, event.uptime) == (ADDRESS, 79, uptime)
    assert parse_kernel_log([prefix + "a routine message"]).looks_like_kernel_log


@pytest.mark.parametrize(
    "lines", [[], ["dmesg: read kernel buffer failed: Operation not permitted"]]
)
def test_other_text_is_not_a_kernel_log(lines):
    assert not parse_kernel_log(lines).looks_like_kernel_log


@pytest.mark.parametrize("joint", ["\n", "\\x0a"])
def test_multiline_gpu_loss_is_one_event(joint):
    text = (
        f"NVRM: The NVIDIA GPU {ADDRESS}{joint}NVRM: has{joint}NVRM: fallen off the bus and is not"
    )
    (event,) = parse_kernel_log(text.splitlines()).events
    assert (event.kind, event.address) == ("gpu-lost", ADDRESS)


def test_truncated_xid_never_has_a_wrong_code():
    for line in list_truncations(XID)[len("NVRM: Xid (") :]:
        (event,) = parse_kernel_log([line]).events
        assert event.code in (None, 79)


def assert_filter_preserves_events(lines):
    matching_lines = [
        line for line in lines if re.search(RELEVANT_RECORD_PATTERN, line, re.IGNORECASE)
    ]
    unfiltered, filtered = parse_kernel_log(lines), parse_kernel_log(matching_lines)
    assert [replace(event, number=0) for event in unfiltered.events] == [
        replace(event, number=0) for event in filtered.events
    ]
    assert unfiltered.driver == filtered.driver


@deterministic
@given(corrupted_text("\n".join(f"3,1,5,-;{line}" for line in LINES)))
def test_filter_preserves_events_of_a_corrupted_log(text):
    assert_filter_preserves_events(text.splitlines())


@pytest.mark.parametrize(("path", "expect"), list_captures("kernel", "*.log"))
def test_public_logs(path, expect):
    lines = path.read_text().splitlines()
    log = parse_kernel_log(lines)

    def select_events(kind):
        return [event for event in log.events if event.kind == kind]

    def count_codes(kind, length):
        addresses = {event.address for event in select_events(kind)}
        return {
            a[:length]: Counter(e.code for e in select_events(kind) if e.address == a)
            for a in addresses
        }

    topics = Counter(event.detail for event in select_events("mlx5"))
    rates = [
        float(r) for e in select_events("bandwidth") for r in re.findall(r"([\d.]+) Gb/s", e.detail)
    ]
    actual = {
        "xid_lines": count_codes("xid", 10),
        "sxid_lines": count_codes("sxid", 12),
        "driver": log.driver,
        "module": log.module,
        "aer_errors": len(select_events("aer")),
        "aer": {event.address: event.detail for event in select_events("aer")},
        "mlx5_insufficient_power": topics["insufficient power"],
        "mlx5_cable_unplugged": topics["Cable unplugged"],
        "mlx5_errors": {event.address: event.detail for event in select_events("mlx5")},
        "limited": [event.address for event in select_events("bandwidth")],
        "gbps": min(rates, default=None),
        "capable_gbps": max(rates, default=None),
        "lost_carrier": Counter(event.detail for event in select_events("link")),
        "nvswitch_errors": [
            {"code": e.code, "fatal": e.fatal, "bus_id": f"0000{e.address}", "port": int(port)}
            for e in select_events("sxid")
            for port in re.findall(r"port (\d+)", e.line)
        ],
    }
    expected = {key: value for key, value in expect.items() if key != "healthy"}
    assert {key: actual[key] for key in expected} == expected
    assert log.looks_like_kernel_log
    assert_filter_preserves_events(lines)


@pytest.mark.parametrize(("path", "expect"), list_captures("kernel", "proc-version-*"))
def test_public_driver_versions(path, expect):
    module = parse_driver_version(path.read_text())
    assert module == DriverModule(expect["driver"], expect["module"] == "open")


def test_truncated_banner_is_unknown():
    end = BANNER.index("  Release") + 1
    assert parse_driver_version(BANNER[:end]) == DriverModule("570.1.02", open=True)
    for text in list_truncations(BANNER)[:end]:
        with pytest.raises(Unknown, match="kernel module's version"):
            parse_driver_version(text)
