from dataclasses import replace

import pytest

from pytest_fabric.hardware.rdma.parse_mlxlink import parse_mlxlink
from pytest_fabric.hardware.rdma.signal_rules import check_signal
from tests.corpus import list_captures
from tests.hardware.rdma.test_parse_mlxlink import LINK


@pytest.mark.parametrize("change", [{}, {"raw_ber": 1e-6}, {"status_opcode": 1023}])
def test_corrected_errors_give_no_finding(change):
    assert check_signal(replace(LINK, **change), "mlx5_3") == []


@pytest.mark.parametrize(
    ("change", "severity", "found"),
    [
        ({"state": "Polling", "symbol_ber": None, "effective_ber": None}, "failed", "Polling"),
        ({"symbol_ber": 2e-12}, "failed", "symbol BER 2e-12"),
        ({"symbol_ber": None, "effective_ber": 1e-9}, "failed", "effective BER 1e-09"),
        ({"effective_ber": 1e-9}, "warning", "effective BER 1e-09"),
        ({"effective_ber": 1e-9, "raw_ber": 1e-3}, "failed", "raw BER 0.001"),
        ({"symbol_ber": None, "effective_ber": None}, "unknown", "N/A"),
        ({"status_opcode": 15, "raw_ber": None}, "unknown", "opcode 15"),
        ({"status_opcode": 15, "raw_ber": None, "effective_ber": 1e-9}, "unknown", "opcode 15"),
        ({"status_opcode": 15}, "warning", "opcode 15"),
        ({"status_opcode": 15, "raw_ber": 1e-6}, "failed", "opcode 15"),
        ({"out_of_range": ("Rx: -12 [-8..6]",), "symbol_ber": 1e-9}, "failed", "Rx: -12"),
    ],
)
def test_degraded_link_gives_one_finding(change, severity, found):
    (finding,) = check_signal(replace(LINK, **change), "mlx5_3")
    assert (finding.device, finding.severity) == ("mlx5_3", severity)
    assert found in finding.found


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "mlxlink-*.json"))
def test_public_output(path, expect):
    assert (check_signal(parse_mlxlink(path.read_text()), "mlx5_0") == []) == expect["healthy"]
