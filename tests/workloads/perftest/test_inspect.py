import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.core.errors import Unknown
from pytest_fabric.workloads.perftest.parse import parse_perftest
from tests.corpus import list_captures


def render_output(
    gbps=195.0, unit="Gb/sec", size=65536, title="RDMA_Write BW", device="mlx5_1", lid=2
):
    value = gbps if unit == "Gb/sec" else gbps * 1e9 / 8 / 2**20
    return (
        f"   {title} Test\n Dual-port : OFF\t\tDevice : {device}\n"
        f" local address: LID 0x01 QPN 0x0a\n remote address: LID 0x0{lid} QPN 0x0b\n"
        f" #bytes  #iterations  BW peak[{unit}]  BW average[{unit}]  MsgRate[Mpps]\n"
        f" {size}  5000  0.00  {value:.2f}\t\t{gbps * 125 / size:.6f}\n"
    )


@pytest.mark.parametrize(("path", "expect"), list_captures("perftest"))
def test_capture_matches_index(cli, path, expect):
    run = cli("inspect", "perftest", path, "--json")
    assert run.status == 0, run.output
    runs = json.loads(run.output)["runs"]
    table, last = runs[-1], runs[-1]["last"]
    facts = {
        **table,
        **last,
        "link_type": table["settings"].get("Link type"),
        "rows": sum(len(entry["rows"]) for entry in runs),
        "largest_size_bytes": last["bytes"],
        "bw_peak_at_largest": last.get("peak"),
        "bw_average_at_largest": last.get("average"),
        "msg_rate_mpps_at_largest": last.get("mpps"),
        "bw_average_gbit_s": round(last.get("gbps", 0), 2),
    }
    # The corpus index takes these values from the source page, not from the output.
    absent_from_output = {"tool": None} if "excerpt" in path.name else {}
    absent_from_output |= {"use_cuda": None} if path.name == "write_bw-cuda-all-sizes.txt" else {}
    assert {key: facts[key] for key in expect} == expect | absent_from_output
    assert table["loopback"] or "loopback" not in path.name


@pytest.mark.parametrize(
    ("text", "severities"),
    [
        (render_output(), []),
        (render_output(180, "MiB/sec").replace("\n", "\r\n"), []),
        ("\ufeff" + render_output(181, "MB/sec"), []),
        (render_output(179, "MB/sec"), ["failed"]),
        (render_output(380, title="RDMA_Write Bidirectional BW"), []),
        (render_output(204, title="RDMA_Write Bidirectional BW"), ["failed"]),
        (render_output(90) + render_output(device="mlx5_2"), ["failed"]),
        (render_output().split("\n", 4)[4], ["unknown"]),
        (render_output(380).split("\n", 4)[4], []),
        (render_output(lid=1), ["unknown"]),
        (render_output(20, size=512), ["unknown"]),
        (render_output().replace("OFF", "ON"), ["unknown"]),
        (render_output() + "Couldn't connect to gpu02:18515\n", ["unknown"]),
        (render_output().rsplit("\n", 2)[0] + "\n" + render_output(), ["unknown"]),
        (render_output() + render_output()[:40], ["unknown"]),
        ("", ["unknown"]),
    ],
)
def test_file_is_evaluated_against_expected_rate(cli, tmp_path, text, severities):
    (tmp_path / "out.txt").write_bytes(text.encode())
    run = cli("inspect", "perftest", "out.txt", "--target", "crusoe-a100", "--json")
    assert [finding["severity"] for finding in json.loads(run.output)["findings"]] == severities
    assert run.status == bool(set(severities) - {"warning"})


@settings(derandomize=True, deadline=None)
@given(st.floats(1, 800), st.sampled_from(["Gb/sec", "MB/sec", "MiB/sec"]), st.integers(2, 200))
def test_units_are_equivalent_and_truncated_output_is_unknown(gbps, unit, cut):
    text = render_output(gbps, unit)
    assert parse_perftest(text)[0].gbps_per_direction == pytest.approx(gbps, abs=0.01)
    with pytest.raises(Unknown):
        parse_perftest(text[:-cut])
