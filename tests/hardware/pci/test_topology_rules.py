import re
from dataclasses import replace

import pytest

from pytest_fabric.hardware.pci.parse_topology import parse_topology
from pytest_fabric.hardware.pci.topology_rules import (
    PciEndpoint,
    check_counts,
    check_devices,
    check_format,
    check_locality,
    check_numa,
)
from tests.corpus import list_captures
from tests.hardware.pci.test_parse_topology import PAIRS
from tests.running import CHECKOUT

GPU0, NIC0, GPU1, NIC1 = BARE_METAL = [
    PciEndpoint("0000:10:00.0", "gpu", "gpu0", 0, "0000:0e:00.0", True),
    PciEndpoint("0000:11:00.0", "nic", "mlx5_0", 0, "0000:0e:00.0", True),
    PciEndpoint("0000:20:00.0", "gpu", "gpu1", 1, "0000:1e:00.0", True),
    PciEndpoint("0000:21:00.0", "nic", "mlx5_1", 1, "0000:1e:00.0", True),
]
VM = [replace(device, switch=None) for device in BARE_METAL]
SECOND_NIC = '<pci busid="0000:21:00.0" class="0x020700"/>'
DETACHED_NIC = PAIRS.replace(SECOND_NIC, "").replace("<!-- the second socket -->", SECOND_NIC)
FLAT = re.sub(r'<pci busid="ffff[^>]*>|</pci>', "", PAIRS)
CLASSLESS = re.sub(r' class="0x0[23]\w+"', "", PAIRS)


def run_rule(rule, text, *arguments):
    findings = rule(parse_topology(text), *arguments, "target.yaml:3")
    assert all(finding.source == "target.yaml:3" and finding.next for finding in findings)
    return [(finding.device, finding.severity) for finding in findings]


@pytest.mark.parametrize("live", [BARE_METAL, VM])
@pytest.mark.parametrize("text", [PAIRS, CLASSLESS])
def test_matching_file_gives_no_finding(text, live):
    assert run_rule(check_format, text) == []
    assert [run_rule(rule, text, live) for rule in (check_devices, check_numa, check_locality)] == [
        [],
        [],
        [],
    ]


@pytest.mark.parametrize("busid", ["0000:1A:00.0", "00000000:10:00.0", "10:00.0", "0000:11:00.0"])
def test_malformed_or_duplicate_bus_id_fails(busid):
    assert run_rule(check_format, PAIRS.replace("0000:10:00.0", busid)) == [(busid, "failed")]


def test_a_file_without_gpus_fails():
    assert run_rule(check_format, PAIRS.replace("0x030200", "0x020000")) == [(None, "failed")]


def test_an_unknown_link_speed_warns_once():
    assert run_rule(check_format, PAIRS.replace("16 GT/s", "32.0 GT/s")) == [
        ("ffff:ff:01.0", "warning")
    ]


def test_moved_device_is_reported_at_both_addresses():
    found = run_rule(check_devices, PAIRS.replace("0000:20:", "0000:22:"), VM)
    assert found == [("0000:22:00.0", "failed"), ("gpu1", "failed")]


def test_a_device_of_another_kind_fails():
    assert run_rule(check_devices, PAIRS.replace("0x020700", "0x030200", 1), VM) == [
        ("mlx5_0", "failed")
    ]


def test_non_fabric_nic_is_optional():
    front_end = PciEndpoint("0000:30:00.0", "nic", "eth0", 0, None, False)
    assert (
        run_rule(check_devices, PAIRS, [*VM[:3], replace(VM[3], is_fabric=False), front_end]) == []
    )
    assert run_rule(check_devices, PAIRS, [*VM, replace(front_end, is_fabric=True)]) == [
        ("eth0", "failed")
    ]


@pytest.mark.parametrize("address", ["0000:21:00.1", "0000:21:01.2"])
def test_ports_and_virtual_functions_count_under_function_0(address):
    port = replace(NIC1, address=address, name="mlx5_2")
    assert run_rule(check_devices, PAIRS, [*BARE_METAL, port]) == []
    assert run_rule(check_devices, PAIRS, [*BARE_METAL[:3], port]) == []
    assert run_rule(check_numa, PAIRS, [replace(port, numa=0)]) == [("mlx5_2", "failed")]


def test_nic_name_under_another_device_fails():
    named = SECOND_NIC.replace("/>", '><nic><net name="mlx5_0"/></nic></pci>')
    assert run_rule(check_devices, PAIRS.replace(SECOND_NIC, named), VM) == [("mlx5_0", "failed")]


@pytest.mark.parametrize(("node", "found"), [(1, [("gpu0", "failed")]), (-1, []), (None, [])])
def test_numa_is_checked_only_if_node_reports_it(node, found):
    assert run_rule(check_numa, PAIRS, [replace(GPU0, numa=node)]) == found


def test_a_gpu_without_its_nic_fails():
    assert run_rule(check_locality, DETACHED_NIC, []) == [("0000:20:00.0", "failed")]
    assert run_rule(check_locality, DETACHED_NIC, VM) == [("gpu1", "failed")]
    assert run_rule(check_locality, DETACHED_NIC, BARE_METAL) == [("gpu1", "failed")]


def test_gpu_without_local_nic_on_node_passes():
    assert (
        run_rule(check_locality, DETACHED_NIC, [*BARE_METAL[:3], replace(NIC1, switch=None)]) == []
    )


def test_flat_file_fails_only_if_node_has_switches():
    assert run_rule(check_locality, FLAT, []) == run_rule(check_locality, FLAT, VM) == []
    assert run_rule(check_locality, FLAT, BARE_METAL) == [("gpu0", "failed"), ("gpu1", "failed")]


def test_swapped_nics_fail():
    live = [GPU0, GPU1, replace(NIC0, switch=GPU1.switch), replace(NIC1, switch=GPU0.switch)]
    assert run_rule(check_locality, PAIRS, live) == [("gpu0", "failed"), ("gpu1", "failed")]


def test_switch_may_be_split_if_every_nic_keeps_a_gpu():
    one_switch = [replace(device, switch=GPU0.switch) for device in BARE_METAL]
    assert run_rule(check_locality, PAIRS, one_switch) == []
    del one_switch[2]
    assert run_rule(check_locality, PAIRS, one_switch) == [("mlx5_1", "failed")]


@pytest.mark.parametrize(
    ("text", "gpus", "ports", "severities"),
    [
        (PAIRS, 2, 2, []),
        (PAIRS, None, None, []),
        (PAIRS, 2, 4, []),
        (PAIRS, 2, 1, []),
        (PAIRS, 8, 8, ["failed", "failed"]),
        (PAIRS, 1, 3, ["failed", "failed"]),
        (PAIRS.replace(SECOND_NIC, ""), 2, 2, ["unknown"]),
        (CLASSLESS, 2, 2, ["unknown"]),
    ],
)
def test_counts(text, gpus, ports, severities):
    assert [severity for _, severity in run_rule(check_counts, text, gpus, ports)] == severities


@pytest.mark.parametrize(
    ("path", "expect"), [capture for capture in list_captures("topo") if "graph" not in capture.id]
)
def test_public_files_give_no_finding(path, expect):
    text = path.read_text().replace('version="2"', 'version="1"')
    live = [
        PciEndpoint(
            entry.busid, entry.kind, entry.busid, entry.numa, next(iter(entry.bridges), None), True
        )
        for entry in parse_topology(text).devices
    ]
    assert run_rule(check_format, text) == run_rule(check_locality, text, []) == []
    assert run_rule(check_counts, text, expect["gpus_by_class"], expect["nics_by_class"]) == []
    assert [run_rule(rule, text, live) for rule in (check_devices, check_numa, check_locality)] == [
        [],
        [],
        [],
    ]
    assert run_rule(check_devices, text, live[1:]) == [(live[0].address, "failed")]


GB200 = (CHECKOUT / "tests/data/cases/topology-gb200.xml").read_text()


@pytest.mark.parametrize(
    ("removed_pattern", "expected_failure_count"),
    [
        ("<c2c [^>]*>", 0),
        (' device="0x2941"', 0),
        ('<c2c [^>]*>| device="0x2941"', 4),
        (r'(?s)<pci busid="001[02]:01.*?</pci>\s*</pci>', 2),
    ],
)
def test_c2c_gpu_needs_a_nic_on_its_cpu(removed_pattern, expected_failure_count):
    findings = run_rule(check_locality, re.sub(removed_pattern, "", GB200), [])
    assert [severity for _, severity in findings] == ["failed"] * expected_failure_count
