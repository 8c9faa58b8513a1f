"""The files of --out_json, and the table of a timed latency run."""

import json

import pytest

from pytest_fabric.core.errors import Unknown
from pytest_fabric.workloads.perftest.parse import LatencyRow, parse_perftest
from tests.running import CHECKOUT

CASES = CHECKOUT / "tests/data/cases"
JSON_REPORT = (CASES / "perftest-out.json").read_text()
TIMED_LATENCY = (CASES / "perftest-timed-latency.txt").read_text()


@pytest.mark.parametrize(
    ("old", "new", "expected_gbps"),
    [
        ("391.60", "391.60", 391.6),
        ("391.60", "46682.36", 391.6),
        ("Write_BW", "Write_Bidirectional_BW", 195.8),
        ("RDMA_Write_BW", "Send_Post_List_BW", 391.6),
    ],
)
def test_json_bandwidth_is_converted_to_gbps_per_direction(old, new, expected_gbps):
    (table,) = parse_perftest(JSON_REPORT.replace(old, new))
    assert (table.device, table.gbps_per_direction) == ("mlx5_0", expected_gbps)
    assert table.bidirectional is not None


def test_concatenated_reports_are_all_read():
    assert len(parse_perftest(TIMED_LATENCY + JSON_REPORT * 2)) == 3
    assert len(parse_perftest("$ cat perftest_out.json\n" + JSON_REPORT)) == 1


@pytest.mark.parametrize("extra", [{"tps_average": 267379.6}, {"t_min": 1.5, "t_max": 4.0}])
def test_json_latency_is_read(extra):
    results = {"MsgSize": 2, "t_avg": 1.87, **extra}
    report = {"test_info": {"test": "RDMA_Read_Latency_Test"}, "results": results}
    (table,) = parse_perftest(json.dumps(report))
    assert (table.tool, table.rows[0].t_avg) == ("ib_read_lat", 1.87)


@pytest.mark.parametrize("cpu_utilization", ["", "\t 3.10"])
def test_timed_latency_has_only_an_average(cpu_utilization):
    (table,) = parse_perftest(TIMED_LATENCY.replace("267379.60", f"267379.60{cpu_utilization}"))
    assert table.rows == [LatencyRow(2, None, None, None, 1.87)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JSON_REPORT[:-10], "cut off"),
        (JSON_REPORT.replace("391.60", "791.60"), "does not match"),
        (JSON_REPORT.replace("391.60", "NaN"), "finite"),
        (JSON_REPORT.replace("BW_average", "other"), "neither"),
        (JSON_REPORT.replace('port": "OFF', 'port": "ON'), "two ports"),
    ],
    ids=lambda value: value[:16],
)
def test_unusable_json_is_unknown(text, message):
    with pytest.raises(Unknown, match=message):
        _ = parse_perftest(text)[0].gbps_per_direction
