import json
from contextlib import suppress

import pytest
from hypothesis import given

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.rdma.parse_mlxlink import MlxlinkStatus, parse_mlxlink
from tests.corpus import list_captures
from tests.text_mutation import corrupted_text, deterministic, list_truncations, to_windows_text

HEALTHY = json.dumps(
    {
        "result": {
            "output": {
                "Operational Info": {"State": "Active", "Speed": "IB-NDR", "Width": "4x"},
                "Physical Counters and BER Info": {
                    "Raw Physical BER": "2E-9",
                    "Effective Physical BER": "15E-255",
                    "Symbol BER": "15E-255",
                    "Effective Physical Errors": "0",
                },
                "Troubleshooting Info": {"Status Opcode": "0", "Recommendation": "No issue"},
                "Module Info": {
                    "Rx Power Current [dBm]": "1.5,-0.5 [-8..6]",
                    "Temperature [C]": "30 [0..0]",
                    "CDR RX": {"values": ["ON"]},
                },
            }
        },
        "status": {"code": 0, "message": "success"},
    }
)
LINK = MlxlinkStatus("Active", 2e-9, 15e-255, 15e-255, 0, "No issue", ())


def test_healthy_port_is_parsed():
    assert parse_mlxlink(HEALTHY) == parse_mlxlink(to_windows_text(HEALTHY)) == LINK


def test_low_rx_power_on_one_lane_is_out_of_range():
    link = parse_mlxlink(HEALTHY.replace("-0.5", "-12.5"))
    assert link.out_of_range == ("Rx Power Current [dBm]: 1.5,-12.5 [-8..6]",)


def test_absent_is_not_zero():
    assert parse_mlxlink(HEALTHY.replace("15E-255", "N/A")).effective_ber is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-E- Failed to open device", "Failed to open"),
        ('{"result": null, "status": {"code": 1, "message": "No such device"}}', "No such device"),
        (HEALTHY.replace('"code": 0', '"code": 1'), "incomplete data"),
        (HEALTHY.replace("2E-9", "nan"), "Raw Physical BER"),
    ],
    ids=lambda value: value[:20],
)
def test_other_text_is_unknown(text, cause):
    with pytest.raises(Unknown, match=cause):
        parse_mlxlink(text)


def test_truncated_output_is_unknown():
    for text in list_truncations(HEALTHY):
        with pytest.raises(Unknown):
            parse_mlxlink(text)


@deterministic
@given(corrupted_text(HEALTHY))
def test_corrupted_text_is_unknown_or_has_valid_ber(text):
    with suppress(Unknown):
        assert (parse_mlxlink(text).raw_ber or 0) >= 0


@pytest.mark.parametrize(("path", "expect"), list_captures("rdma", "mlxlink-*.json"))
def test_public_output(path, expect):
    link = parse_mlxlink(path.read_text())
    assert link.raw_ber == float(expect["raw_ber"])
    assert link.state == expect["state"]
