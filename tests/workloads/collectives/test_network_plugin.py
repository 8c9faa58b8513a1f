"""The evidence in a log, not the plugin's name, decides whether the network uses RDMA."""

import re

import pytest

from tests.workloads.collectives.harness import (
    create_target,
    evaluate_log,
    plan_first_spec,
    simulate_log,
)
from tests.workloads.collectives.logs import (
    format_info,
    inspect_log,
    list_findings,
    read_case,
    remove_lines,
)

HPCX_NAME = "NCCL RDMA Plugin v9"
HPCX_LOG = read_case("plugin-hpcx.log")
PLUGIN_NAMES = ["IB", "IBext_v10", HPCX_NAME, "SPCX", "gIB", "UCX", "Acme Fabric 2.0 (beta)"]
OVER_SOCKETS = "NCCL fell back to sockets"


@pytest.fixture(scope="module")
def live_run(tmp_path_factory):
    target = create_target(tmp_path_factory.mktemp("plugin"))
    spec = plan_first_spec(target, "pairs")
    return spec, simulate_log(target, spec)


@pytest.mark.parametrize("name", PLUGIN_NAMES)
def test_rdma_plugin_passes_under_any_name(cli, tmp_path, live_run, name):
    status, report = inspect_log(
        cli, tmp_path, HPCX_LOG.replace(HPCX_NAME, name), extends="hgx-h100"
    )
    assert (status, report["findings"], report["networks"]) == (0, [], [name])
    spec, log = live_run
    result = evaluate_log(spec, log.replace(HPCX_NAME, name))
    assert (result.passed, result.transport_findings) == (True, {})


@pytest.mark.parametrize(
    "log",
    [
        remove_lines(HPCX_LOG, "NET/IB"),
        HPCX_LOG.replace("NET/IB :", "NET/gIB :"),
        HPCX_LOG + format_info("gpu01", "NET/Socket : Using [0]eth0:10.0.0.1<0>"),
        HPCX_LOG + format_info("gpu01", "NET/OFI Selected provider is verbs;ofi_rxm (found 8)"),
        HPCX_LOG.replace("/GDRDMA\n", "/GDRDMA/flush=None\n"),
    ],
    ids=["GDRDMA only", "own listing", "unselected sockets", "verbs", "flush suffix"],
)
def test_every_form_of_rdma_evidence_passes(cli, tmp_path, log):
    status, report = inspect_log(cli, tmp_path, log, extends="hgx-h100")
    assert (status, report["findings"]) == (0, [])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FastSocket", "Init COMPLETE"),
        ("GPUDirectTCPX_v7", "Init COMPLETE"),
        ("AWS Libfabric", "NET/OFI Selected Provider is tcp (found 1 nics)"),
        ("Libfabric", "NET/OFI Selected provider is sockets, fabric is 10.0.0.0/8"),
        ("IBridge", "NET/IBridge : Using [0]eth1:10.0.1.4<0> [1]eth2:10.0.2.4<0>"),
    ],
)
def test_plugin_over_tcp_fails_despite_gdrdma(cli, tmp_path, live_run, name, message):
    log = HPCX_LOG.replace(HPCX_NAME, name) + format_info("gpu02", message)
    status, report = inspect_log(cli, tmp_path, log, extends="hgx-h100")
    assert status == 1
    assert ("failed", OVER_SOCKETS, "gpu02") in list_findings(
        report, "severity", "problem", "device"
    )
    spec, log = live_run
    log = log.replace(HPCX_NAME, name) + f"gpu02:4000:4000 [0] NCCL INFO {message}\n"
    assert [finding.problem for finding in evaluate_log(spec, log).transport_findings["gpu02"]] == [
        OVER_SOCKETS
    ]


def test_tcp_provider_fails_despite_configured_name(cli, tmp_path):
    log = HPCX_LOG.replace(HPCX_NAME, "Libfabric")
    log += format_info("gpu01", "NET/OFI Selected provider is tcp")
    _, report = inspect_log(cli, tmp_path, log, extends="hgx-h100", nccl={"network": "Libfabric"})
    assert list_findings(report, "problem", "device") == [(OVER_SOCKETS, "gpu01")]


def test_configured_name_must_match(cli, tmp_path):
    _, report = inspect_log(cli, tmp_path, HPCX_LOG, extends="hgx-h100", nccl={"network": "SPCX"})
    assert set(list_findings(report, "problem")) == {("NCCL used an unexpected network",)}


@pytest.mark.parametrize(("gpudirect", "severity"), [(True, "failed"), (False, "unknown")])
def test_plugin_without_rdma_evidence_never_passes(cli, tmp_path, gpudirect, severity):
    log = remove_lines(HPCX_LOG, "NET/IB").replace("/GDRDMA", "")
    expect = {"rdma": {"gpudirect": gpudirect}}
    status, report = inspect_log(cli, tmp_path, log, extends="hgx-h100", expect=expect)
    assert (status, set(list_findings(report, "severity"))) == (1, {(severity,)})


def test_gdrdma_is_no_evidence_if_nccl_found_no_rdma_device(cli, tmp_path):
    log = re.sub("NET/IB : Using.*", "NET/IB : No device found.", HPCX_LOG)
    status, report = inspect_log(cli, tmp_path, log, extends="hgx-h100")
    assert (status, set(list_findings(report, "severity"))) == (1, {("unknown",)})


@pytest.mark.parametrize(
    ("case", "expected"), [("plugin-hpcx.log", "warning"), ("slow-over-tcp.log", "unknown")]
)
def test_log_without_info_lines_needs_rdma_bandwidth(cli, tmp_path, case, expected):
    log, tests = remove_lines(read_case(case), "NCCL INFO"), [{"min_busbw": {"8G": 2}}]
    _, report = inspect_log(cli, tmp_path, log, extends="hgx-h100", nccl={"tests": tests})
    assert set(list_findings(report, "severity")) == {(expected,)}


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"extends": "crusoe-a100"}, HPCX_NAME),
        ({"extends": "hgx-h100"}, "IB"),
        ({"extends": "hgx-h100-roce", "expect": {"hpcx": {"path": "/opt/hpcx"}}}, "SPCX"),
    ],
)
def test_simulator_logs_real_plugin_name(tmp_path, keys, name):
    target = create_target(tmp_path, **keys)
    spec = plan_first_spec(target)
    log = simulate_log(target, spec)
    assert set(re.findall("Using network (.*)", log)) == {name}
    assert evaluate_log(spec, log).passed
