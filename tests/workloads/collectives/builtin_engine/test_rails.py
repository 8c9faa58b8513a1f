"""Tests per-rail measurements of the built-in engine, and the verification of their transport."""

from dataclasses import replace

import pytest

from pytest_fabric.core.requests import SizeSweep
from pytest_fabric.workloads.collectives import plan
from pytest_fabric.workloads.collectives.rails import GpuRail
from tests.workloads.collectives.builtin_engine.harness import PAIR, parse_run_log
from tests.workloads.collectives.harness import evaluate_log

pytestmark = pytest.mark.server

SMALL = SizeSweep(1 << 16, 1 << 16)  # A rail's real message size exceeds the fake NCCL's buffer.


def test_transport_of_concurrent_rails_is_verified(harness):
    expect = {"rdma": {"devices": "mlx5_[0-1]", "link": "infiniband", "rate": 200}}
    with harness.open_cluster(expect=expect, nccl={"iterations": 2, "warmup": 1}) as cluster:
        cluster.prepare()
        group = cluster.target.default_group
        steps = [
            plan.plan_rail_measurement(group, GpuRail(port, gpu))
            for gpu, port in enumerate(group.ports)
        ]
        responses = cluster.send_requests(
            *(replace(step.build_request([PAIR]), sizes=SMALL) for step in steps)
        )
    for step, other, response in zip(steps, steps[::-1], responses, strict=True):
        (run,) = response["runs"]
        hosts = [rank.host for rank in parse_run_log(run).runs[0].devices]
        result = evaluate_log(step, run["log"], hosts, status=run["status"])
        assert (result.transport_findings, result.run is not None) == ({}, True), result.findings
        assert evaluate_log(other, run["log"], hosts).bad_transport_nodes == set(PAIR)
