"""Idle ranks must not be reported as another job, mask one, or occupy a GPU that is needed."""

import pytest

from pytest_fabric.core.requests import CommandRequest, ProbeRequest
from pytest_fabric.hardware.probing import GPU_USAGE_SECTIONS
from pytest_fabric.hardware.snapshot import NodeSnapshot
from pytest_fabric.workloads.idle import check_gpus_idle
from tests.lab.hardware import install_nvml
from tests.workloads.collectives.builtin_engine.harness import (
    build_request,
    get_rank_pids,
    parse_run_log,
)

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def cluster(harness):
    with harness.open_cluster() as cluster:
        cluster.prepare()
        yield cluster


def set_gpu_usage(harness, processes, used=0):
    gpu = {
        "Handle": True,
        "UUID": "GPU-00000000-0000-0000-0000-000000000000",
        "MemoryInfo(v2)": {"total": 1 << 36, "used": used},
        "ComputeRunningProcesses": processes,
    }
    install_nvml(harness.directory, {"Init": None, "Count": 1, "gpus": [gpu]})


@pytest.mark.parametrize(
    ("processes", "used", "expected_reason"),
    [
        ([7001], 0, None),
        ([7001, 7002], 0, "7002 is on it"),
        ([], 4 << 30, "of its memory is in use"),
        ([7001], 4 << 30, "7001 is on it"),
    ],
    ids=["idle rank", "another job", "invisible job", "invisible job and idle rank"],
)
def test_idle_ranks_are_kept_only_if_they_account_for_all_gpu_usage(
    harness, cluster, processes, used, expected_reason
):
    rank_pid = get_rank_pids(cluster.measure_runs()[0])[0]
    set_gpu_usage(harness, processes, used)
    error = check_gpus_idle(
        "gpu01",
        NodeSnapshot(*cluster.send_requests(ProbeRequest("gpu01", "before", GPU_USAGE_SECTIONS))),
    )
    assert (expected_reason in error.reason) if expected_reason else error is None, error
    assert (rank_pid in harness.list_rank_pids()) == (expected_reason is None)


@pytest.mark.parametrize(
    "other",
    [
        CommandRequest("gpu01", "true", "site.check", 0),
        ProbeRequest("gpu01", "dcgm", {"dcgm": {"read": "commands", "scripts": {"dcgmi": "true"}}}),
    ],
    ids=["a command", "a tool"],
)
def test_other_requests_terminate_only_idle_ranks(harness, cluster, other):
    first_pid, second_pid = get_rank_pids(cluster.measure_runs()[0])
    cluster.send_requests(other)
    assert {first_pid, second_pid} & harness.list_rank_pids() == {second_pid}
    response, _ = cluster.send_requests(build_request(iterations=50), other)
    assert parse_run_log(response["runs"][0]).valid


def test_reading_port_counters_keeps_the_ranks(harness, cluster):
    rank_pids = get_rank_pids(cluster.measure_runs()[0])
    cluster.send_requests(
        ProbeRequest("gpu01", "counters", {"rdma": {"read": "rdma", "brief": True}})
    )
    assert set(rank_pids) <= harness.list_rank_pids()
