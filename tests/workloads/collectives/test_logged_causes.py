"""Live runs and derived thresholds use what the NCCL log and settings show."""

from dataclasses import replace

import pytest

from pytest_fabric.fault_isolation import describe
from pytest_fabric.fault_isolation.causes import IsolatedCause
from pytest_fabric.workloads.collectives import plan, simulate
from pytest_fabric.workloads.collectives.rails import GpuRail
from tests.workloads.collectives.harness import (
    CollectiveHarness,
    create_target,
    evaluate_log,
    plan_first_spec,
    simulate_log,
)
from tests.workloads.collectives.logs import format_info, inspect_log, read_case, remove_lines
from tests.workloads.collectives.test_inspect_output import CRASH_LOG, ONE_RAIL, format_warning


@pytest.mark.parametrize(
    "log",
    [
        CRASH_LOG,
        CRASH_LOG + "Too many open files\n",
        remove_lines(CRASH_LOG, "failure|job"),
        CRASH_LOG + format_info("gpu01", "Using network Socket"),
    ],
    ids=["crash", "known cause", "hang", "sockets"],
)
def test_failed_run_quotes_first_warning(tmp_path, log):
    spec = plan_first_spec(create_target(tmp_path))
    result = evaluate_log(spec, log + format_warning("gpu02", "a new message"), status=3)
    [finding] = result.findings or result.transport_findings["gpu01"]
    assert "on gpu02: NCCL WARN a new message" in finding.found


def test_slow_run_names_logged_cause_instead_of_switches(tmp_path):
    target = create_target(tmp_path)
    spec = plan_first_spec(target)
    log = simulate_log(target, spec, "slow-link@gpu02")
    log += format_info("gpu02", "NCCL_MAX_NCHANNELS set by environment to 2.")
    [symptom] = evaluate_log(spec, log).symptoms
    cause = IsolatedCause("spine", ("gpu01", "gpu02"), ())
    for result in (
        symptom.finding,
        describe.add_bisection_result(symptom, [cause]),
        describe.build_cause_finding(cause, symptom),
    ):
        assert "NCCL_MAX_NCHANNELS=2" in result.next
        assert "spine" not in result.next


@pytest.mark.parametrize(
    ("nccl", "expected_devices"),
    [
        ({}, {"gpu03"}),
        ({"racks": {"a": "gpu[01-02,04]", "b": "gpu03"}}, set()),
        ({"env": {"NCCL_MNNVL_ENABLE": 0}}, set()),
    ],
)
def test_split_nvlink_domain_fails_run_of_all_nodes(tmp_path, monkeypatch, nccl, expected_devices):
    harness = CollectiveHarness(tmp_path, extends="gb200-nvl72", nccl=nccl)
    simulate_run = simulate.simulate_run

    def simulate_split_run(machines, request, share):  # The earlier probes see one domain.
        for gpu in harness.machines["gpu03"].gpus:
            gpu["GpuFabricInfo"] = {**gpu["GpuFabricInfo"], "cliqueId": 9}
        return simulate_run(machines, request, share)

    harness.cluster.evaluator.get_result("nvlink.fabric", "gpu03")
    monkeypatch.setattr(simulate, "simulate_run", simulate_split_run)
    assert harness.run().failures == {("nccl.all_nodes", None, node) for node in expected_devices}


def test_rail_run_in_rack_may_use_network(tmp_path):
    target = create_target(tmp_path, "gb200-nvl72")
    spec = plan.plan_rail_measurement(target.default_group, GpuRail("mlx5_0:1", 0))
    log = simulate_log(target, spec)
    assert "via NET" in log
    assert evaluate_log(spec, log).passed


@pytest.mark.parametrize(
    "message",
    [
        "NCCL_ALGO set by environment to ^Ring",
        "NCCL_ALGO set by environment to allreduce:tree",
        "AllReduce: 8589934592 Bytes -> Algo TREE proto SIMPLE channel{Lo..Hi}={0..1}",
    ],
)
def test_two_node_tree_at_half_speed_fails(cli, tmp_path, message):
    log = remove_lines(read_case("tree-half-speed.log"), "NCCL_ALGO")
    status, report = inspect_log(cli, tmp_path, log + format_info("gpu01", message), **ONE_RAIL)
    assert (status, [finding["found"] for finding in report["findings"]]) == (1, ["11.2 GB/s"])


@pytest.mark.parametrize("keys", [ONE_RAIL, {"extends": "crusoe-a100"}, {"extends": "hgx-h100"}])
def test_healthy_two_node_tree_passes(tmp_path, keys):
    target = create_target(tmp_path, **keys, nccl={"tests": [{"algorithm": "Tree"}]})
    spec = plan_first_spec(target)
    assert evaluate_log(spec, simulate_log(target, spec)).findings == ()
    ring = replace(spec, test=spec.test.model_copy(update={"algorithm": "Ring"}))
    assert spec.thresholds[0].busbw >= ring.thresholds[0].busbw
