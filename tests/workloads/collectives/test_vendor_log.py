"""`inspect nccl --target` on simulated logs that do not match the target's tests."""

import pytest

from tests.running import write_target
from tests.workloads.collectives.harness import create_target, plan_first_spec, simulate_log

THRESHOLD = {"min_busbw": {"2G": 170}}
RING = {"algorithm": "Ring"}


@pytest.fixture
def create_log(tmp_path):
    def make(nodes=2, **test):
        target = create_target(tmp_path, nccl={"tests": [test]})
        log = simulate_log(target, plan_first_spec(target, nodes=nodes))
        if algorithm := test.get("algorithm"):
            log += f"gpu01:4000:4000 [0] NCCL INFO NCCL_ALGO set by environment to {algorithm}\n"
        return log

    return make


@pytest.fixture
def inspect(cli, tmp_path):
    def run(log, *tests, encoding="utf-8", **keys):
        (tmp_path / "sent.log").write_text(log, encoding=encoding)
        write_target(tmp_path, extends="crusoe-a100", nccl={"tests": tests or [{}]}, **keys)
        return cli("inspect", "nccl", "sent.log", "--target=site")

    return run


def test_expected_run_passes_without_a_warning(inspect, create_log):
    run = inspect(create_log(), THRESHOLD, nodes="gpu[01-02]")
    assert run.status == 0
    assert "WARNING" not in run.output


def test_another_collective_does_not_meet_the_threshold(inspect, create_log):
    run = inspect(create_log(collective="all_gather"), THRESHOLD)
    assert run.status == 1
    assert "a threshold of the target was not evaluated" in run.output


def test_thresholds_without_a_run_are_listed(inspect, create_log):
    run = inspect(create_log(), THRESHOLD, {"collective": "alltoall", "min_busbw": {"2G": 30}})
    assert run.status == 0
    assert "WARNING a threshold of the target was not evaluated" in run.output


def test_every_test_of_the_collective_is_evaluated(inspect, create_log):
    run = inspect(create_log(), THRESHOLD, {"max_latency": {8: 1}})
    assert run.status == 1
    assert "latency at 8 B is" in run.output


def test_ring_threshold_requires_a_ring(inspect, create_log):
    assert inspect(create_log(), {**THRESHOLD, **RING}).status == 1
    assert inspect(create_log(**RING), {**THRESHOLD, **RING}).status == 0


def test_runs_of_one_file_are_validated_separately(inspect, create_log):
    table = "".join(line for line in create_log().splitlines(True) if "NCCL INFO" not in line)
    run = inspect(create_log() + table.replace("Pid   40", "Pid   50"))
    assert "does not show which network" in run.output


def test_average_of_another_sweep_is_unknown(inspect, create_log):
    test = {"min_average": 100, "sizes": {"min": "128K", "max": "2G", "factor": 128}}
    run = inspect(create_log(sizes={"min": "512M", "max": "2G"}), test)
    assert run.status == 1
    assert "no average busbw over the target's sizes" in run.output


def test_two_nodes_do_not_cover_a_target_with_groups(inspect, create_log):
    groups = {"newer": {"nodes": "gpu01", "expect": {"driver": ">=550"}}}
    run = inspect(create_log(), nodes="gpu[01-04]", groups=groups)
    assert run.status == 1
    assert "does not cover all nodes" in run.output


@pytest.mark.parametrize(("nodes", "status"), [("gpu[02-03]", 1), ("10.0.0.[1-2]", 0)])
def test_hosts_that_the_target_does_not_list_are_named(inspect, create_log, nodes, status):
    run = inspect(create_log(), nodes=nodes)
    assert run.status == status
    assert "does not list these hosts" in run.output


def test_utf16_file_gets_encoding_advice(inspect, create_log):
    run = inspect(create_log(), encoding="utf-16")
    assert run.status == 1
    assert "as UTF-8" in run.output
