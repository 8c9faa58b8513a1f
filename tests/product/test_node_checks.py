"""Node states that no named fault produces, and that could be evaluated incorrectly."""

from datetime import date

import pytest

from pytest_fabric.hardware.host.simulate import format_meminfo
from pytest_fabric.runner.cluster import Cluster
from pytest_fabric.runner.target_loading import open_target
from pytest_fabric.simulator.cluster import SimulatedCluster
from tests.hardware.evidence import UnjournalledEvidence
from tests.running import run_simulation, write_target

GIB = 1 << 30


class SimulatedNodes:
    """Three simulated nodes. Modify `machines`, then call `get_outcomes`."""

    def __init__(self, directory, **keys):
        self.target = open_target(str(write_target(directory, nodes="a,b,c", **keys)))
        self.simulated = SimulatedCluster(self.target)
        self.machines = self.simulated.machines

    def get_outcomes(self, check):
        evidence = UnjournalledEvidence(self.simulated, lambda _, response: response)
        evaluator = Cluster(self.target, evidence, date.today(), "quick").evaluator
        return [evaluator.get_result(check, node).outcome for node in self.target.nodes]


@pytest.mark.parametrize(
    ("expect", "check"), [({"memory": "2T"}, "host.memory"), ({}, "host.uniform")]
)
def test_one_lost_dimm_of_32_is_found(tmp_path, expect, check):
    nodes = SimulatedNodes(tmp_path, extends="hgx-h100", expect=expect)
    for name, gib in {"a": 2015.4, "b": 2015.6, "c": 1952.5}.items():
        nodes.machines[name].host["/proc/meminfo"] = format_meminfo(gib * GIB, 0)
    assert nodes.get_outcomes(check) == ["passed", "passed", "failed"]


def test_expected_nvlink_speed_requires_a_link(tmp_path):
    nodes = SimulatedNodes(tmp_path, expect={"gpus": {"count": 2, "nvlink_speed": 25}})
    for gpu in nodes.machines["c"].gpus:
        gpu["NvLinkState"] = []
    assert nodes.get_outcomes("nvlink.speed")[2] == "failed"


def test_a_setting_may_be_pasted_with_its_tabs(tmp_path):
    nodes = SimulatedNodes(
        tmp_path, expect={"settings": {"net.ipv4.tcp_rmem": "4096\t131072  6291456"}}
    )
    assert nodes.get_outcomes("host.settings") == ["passed"] * 3


def test_the_loss_of_a_nodes_only_gpu_is_one_finding(tmp_path):
    write_target(tmp_path, extends="hgx-h100", expect={"gpus": {"count": 1}, "rdma": None})
    run = run_simulation(tmp_path, "site", "gpu-missing@gpu02", level="quick")
    assert [check for check, _, _ in run.get_findings() + run.get_findings("unknown")] == [
        "gpu.count"
    ]


def test_kernel_log_overflow_under_load_is_unknown(tmp_path):
    def inject_overflow(request, response):
        if getattr(request, "phase", "") == "after load" and request.node == "c":
            response["kernel"]["found"]["first"] = "6,9000,5000000000,-;audit: denied"
        return response

    nodes = SimulatedNodes(tmp_path, extends="hgx-h100")
    evidence = UnjournalledEvidence(nodes.simulated, inject_overflow)
    evaluator = Cluster(nodes.target, evidence, date.today(), "standard").evaluator
    evaluator.get_result("load.cuda_runs", "a")
    outcomes = [evaluator.get_result("load.kernel_log", node).outcome for node in "abc"]
    assert outcomes == ["passed", "passed", "unknown"]
