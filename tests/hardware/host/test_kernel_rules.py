import pytest

from pytest_fabric.hardware.host import kernel_rules
from pytest_fabric.hardware.host.parse_kernel_log import parse_kernel_log
from tests.corpus import list_captures
from tests.hardware.host.test_parse_kernel_log import ADDRESS, LINES, NIC

RULES = (
    kernel_rules.find_gpu_errors,
    kernel_rules.find_nvswitch_errors,
    kernel_rules.find_pcie_errors,
    kernel_rules.find_nic_errors,
    kernel_rules.find_host_errors,
)
SWITCH = "0000:05:00.0"


def evaluate_lines(*lines):
    events = parse_kernel_log(lines).events
    return [finding for rule in RULES for finding in rule(events)]


def list_device_severities(*lines):
    return [(finding.device, finding.severity) for finding in evaluate_lines(*lines)]


def format_xid(code, text="", bus="3b", second=1000):
    return f"[{second}.000000] NVRM: Xid (PCI:0000:{bus}:00): {code}, {text}"


def format_sxid(code, text, second=1000):
    return f"[{second}.000000] nvidia-nvswitch0: SXid (PCI:{SWITCH}): {code}, {text}, Link 3"


@pytest.mark.parametrize("code", [48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 156])
def test_hardware_codes_fail(code):
    (finding,) = evaluate_lines(format_xid(code))
    assert (finding.device, finding.severity) == (ADDRESS, "failed")
    assert f"Xid {code}" in finding.problem
    assert finding.code == f"xid-{code}"


@pytest.mark.parametrize("code", [63, 92, 94, 144, 150, 9999])
def test_other_codes_warn_unless_fatal(code):
    assert list_device_severities(format_xid(code, "Nonfatal")) == [(ADDRESS, "warning")]
    assert list_device_severities(format_xid(code, "Fatal")) == [(ADDRESS, "failed")]


def test_application_codes_never_fail():
    assert list_device_severities(format_xid(43), format_xid(45)) == []
    assert list_device_severities(format_xid(13), format_xid(31), format_xid(68)) == [
        (ADDRESS, "warning")
    ]


def test_a_cascade_is_one_finding_at_its_cause():
    (finding,) = evaluate_lines(
        format_xid(13),
        format_xid(48),
        format_xid(63),
        format_xid(94),
        format_xid(95),
        format_xid(45),
    )
    assert "Xid 48" in finding.problem
    assert finding.found.endswith("(and 4 more, with codes 13, 63, 94, 95)")
    assert "Xid 94" in evaluate_lines(format_xid(13), format_xid(94))[0].problem


def test_equal_faults_have_equal_problems():
    one, other = evaluate_lines(format_xid(48), format_xid(48, bus="4c", second=2000))
    assert one.problem == other.problem
    assert one.device != other.device


def test_an_unreadable_code_is_unknown():
    assert list_device_severities("NVRM: Xid (PCI:0000:3b:00): 7") == [(None, "unknown")]


def test_link_errors_are_attributed_to_the_lost_gpu():
    neighbour = format_xid(74, bus="4c", second=1005)
    assert list_device_severities(format_xid(79), neighbour, format_sxid(20034, "Fatal", 1012)) == [
        (ADDRESS, "failed")
    ]


@pytest.mark.parametrize(
    "line", [format_sxid(20034, "Fatal", 5000), format_sxid(23001, "Fatal", 1001)]
)
def test_later_or_internal_sxid_is_attributed_to_the_nvswitch(line):
    assert list_device_severities(format_xid(79), line) == [(ADDRESS, "failed"), (SWITCH, "failed")]


def test_switch_errors_by_severity():
    assert list_device_severities(format_sxid(20034, "Fatal")) == [(SWITCH, "failed")]
    assert list_device_severities(format_sxid(12028, "Non-fatal")) == [(SWITCH, "warning")]
    assert list_device_severities(format_sxid(22013, "Non-fatal")) == []


@pytest.mark.parametrize(("line", "event"), LINES.items())
def test_every_event_kind_matches_one_rule(line, event):
    (finding,) = evaluate_lines(line)
    assert finding.next
    assert finding.code
    if event[-1]:
        assert finding.severity == "failed"


@pytest.mark.parametrize(
    ("text", "severity"),
    [
        ("Detected insufficient power on the PCIe slot (27W).", None),
        ("Port module event: module 0, Cable unplugged", None),
        ("err: ACCESS_REG(0x805) op_mod(0x1) failed, status bad parameter(0x3)", None),
        ("err: CREATE_QP(0x500) op_mod(0x0) failed, status bad parameter(0x3)", "warning"),
        ("err: CREATE_QP(0x500) op_mod(0x0) failed, status internal error(0x1)", "failed"),
        ("device's health compromised - reached miss count", "failed"),
        ("High temperature on sensors with bit set 0 1", "failed"),
        ("PCIe Bus Error: severity=Corrected, type=Physical Layer", "warning"),
    ],
)
def test_nic_messages(text, severity):
    assert list_device_severities(f"{NIC}: {text}") == ([(ADDRESS, severity)] if severity else [])


@pytest.mark.parametrize(
    ("second", "times", "found"),
    [(20, 3, []), (900, 2, [(ADDRESS, "warning")]), (900, 3, [(ADDRESS, "failed")])],
)
def test_link_flaps_count_once_and_only_after_boot(second, times, found):
    flap = [f"{NIC} ens1: Link up", f"{NIC} ens1: Link down", "networkd[9]: ens1: Lost carrier"]
    assert list_device_severities(*[f"[{second}.000000] {line}" for line in flap * times]) == found


@pytest.mark.parametrize(("path", "expect"), list_captures("kernel", "*.log"))
def test_public_logs(path, expect):
    severities = [
        severity for _, severity in list_device_severities(*path.read_text().splitlines())
    ]
    allowed = {True: [[]], False: [["failed"]], None: [["warning"] * len(severities)]}
    assert severities in allowed[expect["healthy"]]
