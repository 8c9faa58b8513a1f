"""`inspect nccl`: the formats that it reads, the errors that it quotes and its advice."""

import json
import re

import pytest

from pytest_fabric.workloads.collectives.algorithms import excludes_ring
from tests.workloads.collectives.logs import (
    format_info,
    inspect_log,
    list_findings,
    read_case,
    remove_lines,
)

CRASH_LOG = remove_lines(read_case("cause-socket-handshake.log"), "NCCL WARN")
HPCX_LOG = read_case("plugin-hpcx.log")
HIGH_THRESHOLD = {"tests": [{"min_busbw": {"8G": 480}}]}
ONE_RAIL = {"extends": "dgx-a100", "expect": {"rdma": {"devices": "mlx5_0", "rate": 100}}}


def format_warning(host, message):
    return f"[2027-01-05 09:20:11] {host}:7:8 [0] init.cc:1 NCCL WARN {message}\n"


@pytest.mark.parametrize(
    "log",
    [CRASH_LOG, remove_lines(CRASH_LOG, "failure|job"), "", CRASH_LOG + "Too many open files\n"],
    ids=["crash", "hang", "no run", "known cause"],
)
@pytest.mark.parametrize("tag", ["", "[1,3]<stdout>:", " 3: ", "[3] "])
def test_first_warning_is_quoted_with_its_host(cli, tmp_path, log, tag):
    log += tag + format_warning("gpu02", "a new message") + format_warning("gpu01", "a later one")
    status, report = inspect_log(cli, tmp_path, log)
    assert status == 1
    assert ("gpu02", "NCCL WARN a new message") in list_findings(report, "device", "found")
    assert "a later one" not in str(report["findings"])


def test_consequence_does_not_hide_unrecognized_warning(cli, tmp_path):
    log = CRASH_LOG + format_warning("gpu01", "Connection closed by remote peer gpu02<4>")
    log += format_warning("gpu02", "a new message") + "Too many open files\n"
    quotes = list_findings(inspect_log(cli, tmp_path, log)[1], "device", "found")
    assert ("gpu01", "NCCL WARN Connection closed by remote peer gpu02<4>") in quotes
    assert ("gpu02", "NCCL WARN a new message") in quotes


def test_unrecognized_warning_does_not_fail_valid_run(cli, tmp_path):
    status, report = inspect_log(cli, tmp_path, HPCX_LOG + format_warning("gpu01", "a notice"))
    assert (status, report["findings"]) == (0, [])


def test_port_error_fails_valid_run(cli, tmp_path):
    warning = format_warning("gpu01", "NET/IB : mlx5_3:1 Got non-fatal async event: port error(10)")
    status, report = inspect_log(cli, tmp_path, HPCX_LOG + warning)
    assert (status, list_findings(report, "severity", "device")) == (1, [("failed", "gpu01")])


def test_unrecognized_open_mpi_message_is_quoted(cli, tmp_path):
    log = read_case("cause-open-mpi.log").replace("an OFI Libfabric library call", "a new call")
    [(host, text)] = [
        (finding["device"], finding["found"])
        for finding in inspect_log(cli, tmp_path, log)[1]["findings"]
        if finding["problem"] == "first error message"
    ]
    assert host == "gpu02"
    assert re.match(r"Open MPI failed a new call \(fi_endpoint\).*Invalid argument", text)


@pytest.mark.parametrize("kind", ["nccl", "kernel", "dcgm", "perftest", "topology"])
def test_text_of_another_kind_is_quoted_without_encoding_advice(cli, tmp_path, kind):
    (tmp_path / "sent").write_bytes(b"\nYour quota is used up, Ren\xe9.\n")
    run = cli("inspect", kind, "sent")
    assert run.status == 1
    assert "Your quota is used up" in run.output
    assert "UTF-8" not in run.output


def test_slow_run_without_logged_cause_gets_switch_advice(cli, tmp_path):
    _, report = inspect_log(cli, tmp_path, HPCX_LOG, extends="hgx-h100", nccl=HIGH_THRESHOLD)
    assert ["spine" in finding["next"] for finding in report["findings"]] == [True]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (HPCX_LOG.replace("/GDRDMA", ""), "GPUDirect"),
        (HPCX_LOG.replace("/7/GDRDMA", "/7"), "GPUDirect"),
        (re.sub(r"v9/\d/", "v9/0/", HPCX_LOG), "1 of 8 rails"),
        (HPCX_LOG.replace(" [7]mlx5_11:1/IB", ""), "cannot use a fabric port"),
        (HPCX_LOG + format_info("gpu01", "NCCL_MAX_NCHANNELS set by environment to 2."), "S=2"),
        (HPCX_LOG + format_info("gpu01", "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"), "SHM"),
        (HPCX_LOG + format_warning("gpu01", "a new message"), "gpu01: NCCL WARN a new message"),
    ],
    ids=["no GDR", "partial GDR", "one rail", "missing port", "setting", "SHM", "warning"],
)
def test_logged_cause_replaces_switch_advice(cli, tmp_path, log, cause):
    _, report = inspect_log(cli, tmp_path, log, extends="hgx-h100", nccl=HIGH_THRESHOLD)
    [advice] = [f["next"] for f in report["findings"] if f["found"] == "469 GB/s"]
    assert cause in advice
    assert "spine" not in str(report["findings"])


@pytest.mark.parametrize(
    ("second_host", "labels"), [("gpu02", ["gpu01", "gpu02"]), ("gpu01", ["run 1", "run 2"])]
)
def test_findings_of_separate_runs_name_their_run(cli, tmp_path, second_host, labels):
    log = read_case("two-separate-tables.log").replace("gpu02", second_host)
    _, report = inspect_log(cli, tmp_path, log, extends="hgx-h100")
    assert all(finding["device"] for finding in report["findings"])
    assert all(label in str(list_findings(report, "device")) for label in labels)


def test_mpich_tags_do_not_change_result(cli, tmp_path):
    tagged = re.sub(r"(?m)^(gpu02.*)|^(.)", lambda m: f"[{8 if m[1] else 0}] {m[0]}", HPCX_LOG)
    tagged = tagged.replace("  -1 ", "  -1[0]  ")
    expected = inspect_log(cli, tmp_path, HPCX_LOG, extends="hgx-h100")
    assert inspect_log(cli, tmp_path, tagged, extends="hgx-h100") == expected


def test_table_from_another_mpich_rank_is_an_independent_copy(cli, tmp_path):
    log = read_case("mpich-rank-tags.log").replace("[0] ", "[1] ")
    assert inspect_log(cli, tmp_path, log)[1]["runs"][0]["reason"] == "independent_copies"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda report: None, None),
        (lambda r: r.update(average_bus_bandwidith=r.pop("average_bus_bandwidth")), None),
        (lambda report: report["results"][1]["in_place"].update(nwrong=3), "wrong_values"),
        (lambda report: report["out_of_bounds"].update(count=1), "wrong_values"),
        (lambda report: report.pop("out_of_bounds"), "truncated"),
        (lambda report: report["results"].pop(0), "damaged_table"),
        (lambda report: report["results"][2]["in_place"].update(bus_bw=900), "damaged_table"),
        (lambda report: report["results"][2]["in_place"].update(bus_bw="nan"), "damaged_table"),
    ],
)
def test_json_report_is_validated_like_a_log(cli, tmp_path, edit, reason):
    document = json.loads(read_case("nccl-tests-out.json"))
    edit(document)
    status, report = inspect_log(cli, tmp_path, json.dumps(document, indent=2), extends="hgx-h100")
    assert (status, report["runs"][0]["reason"]) == (bool(reason), reason)


def test_json_report_gives_algorithm_but_no_other_environment(cli, tmp_path):
    document = json.loads(read_case("nccl-tests-out.json"))
    document["env"] += ["NCCL_ALGO=Tree", "API_TOKEN=hunter2"]
    nccl = {"tests": [{"algorithm": "Tree", "min_busbw": {"8G": 400}}]}
    status, report = inspect_log(cli, tmp_path, json.dumps(document), extends="hgx-h100", nccl=nccl)
    assert status == 0
    assert "hunter2" not in str(report)


def test_json_report_may_follow_other_text(cli, tmp_path):
    text = read_case("nccl-tests-out.json")
    expected = inspect_log(cli, tmp_path, text)
    assert inspect_log(cli, tmp_path, f"$ cat out.json\n{text}\n$ ") == expected


def test_truncated_json_report_is_unknown(cli, tmp_path):
    status, report = inspect_log(cli, tmp_path, read_case("nccl-tests-out.json")[:-200])
    assert status == 1
    assert "cut off" in report["findings"][0]["problem"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        *[(value, True) for value in ("Tree", "nvlstree,TREE", "^Ring", "ring;allreduce:tree")],
        *[(value, False) for value in (None, "Ring", "Tree,Ring", "^Tree", "broadcast:tree")],
    ],
)
def test_algorithm_setting_excludes_ring(setting, expected):
    assert excludes_ring(setting) is expected


def test_ambiguous_two_node_result_recommends_ring(cli, tmp_path):
    log = remove_lines(read_case("tree-half-speed.log"), "NCCL_ALGO")
    _, report = inspect_log(cli, tmp_path, log, **ONE_RAIL)
    expected = [("warning", "Request a run with NCCL_ALGO=Ring.")]
    assert list_findings(report, "severity", "next") == expected
