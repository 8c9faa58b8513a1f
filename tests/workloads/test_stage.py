"""The rules that the load stage applies to any workload, shown on one that runs a command."""

import pytest

from pytest_fabric.core.errors import InputError, Unknown
from pytest_fabric.core.metrics import Metric
from pytest_fabric.core.raw_data import parse_command_result
from pytest_fabric.core.registry import activate_registry
from pytest_fabric.core.requests import CommandRequest
from pytest_fabric.core.results import Finding, Result
from pytest_fabric.runner.evaluator import Blocked
from pytest_fabric.simulator.fault_registry import Fault
from pytest_fabric.simulator.faults import FAULTS, list_faults
from pytest_fabric.simulator.machine import make_command_result
from pytest_fabric.workloads.gpu_stress.workload import GpuStressWorkload
from pytest_fabric.workloads.per_node import PerNodeWorkload
from tests.running import run_simulation


class CountWorkload(PerNodeWorkload):
    check_id = "load.cuda_runs"
    resources = frozenset({"gpus"})
    phase = "count"
    faults = (Fault("miscount", check_id, lambda machine: None),)

    def build_request(self, node):
        return CommandRequest(node.name, "echo 7", self.phase, 1)

    def parse_response(self, node, response):
        return int(parse_command_result(response, "echo").stdout)

    def list_metrics(self, node, result):
        return [Metric("count", result, "", node.name)]

    @classmethod
    def simulate(cls, cluster, request):
        return make_command_result("7\n") if isinstance(request, CommandRequest) else None


@pytest.fixture
def registered():
    import_path = f"{__name__}:CountWorkload"
    deactivate = activate_registry([lambda registry: registry.workloads.add("count", import_path)])
    yield
    deactivate()


def list_command_batches(site):
    batches = (batch for batch in site.batches if isinstance(batch[0], CommandRequest))
    return [[request.node for request in batch] for batch in batches]


def list_measured_nodes(site):
    return [m.node for m in site.cluster.load.build_report().metrics if m.name == "count"]


def test_workload_runs_once_on_all_nodes_concurrently(registered, create_site):
    site = create_site()
    workload = site.cluster.run_workload(CountWorkload)
    assert site.cluster.run_workload(CountWorkload) is workload
    assert list_command_batches(site) == [["gpu01", "gpu02", "gpu03"]]
    assert list_measured_nodes(site) == ["gpu01", "gpu02", "gpu03"]


def test_report_starts_no_workload(registered, create_site):
    site = create_site("burn-in", load={"perftest": {}})
    assert site.cluster.load.build_report().metrics == []
    assert site.requests == []


def test_error_on_one_node_does_not_affect_the_others(registered, create_site):
    site = create_site(nodes="gpu[01-04]")
    FAULTS["unreachable"].inject(site.machines["gpu01"])
    assert site.cluster.evaluator.get_result("gpu.idle", "gpu02").passes
    site.machines["gpu02"].gpus[0]["ComputeRunningProcesses"] = [4711]
    site.modify_response = lambda request, response: (
        {"error": "EIO"}
        if isinstance(request, CommandRequest) and request.node == "gpu03"
        else response
    )
    workload = site.cluster.run_workload(CountWorkload)

    assert list_command_batches(site) == [["gpu03", "gpu04"]]
    assert list_measured_nodes(site) == ["gpu04"]
    errors = {"gpu01": (Blocked, "excluded"), "gpu02": (Unknown, "4711"), "gpu03": (Unknown, "EIO")}
    for node, (error_type, text) in errors.items():
        with pytest.raises(error_type, match=text):
            workload.get_result(site.cluster.node(node))


def test_crashed_workload_yields_no_partial_result(registered, create_site):
    site = create_site()
    site.modify_response = lambda request, response: (
        make_command_result("seven")
        if isinstance(request, CommandRequest) and request.node == "gpu03"
        else response
    )
    for _ in range(2):
        with pytest.raises(ValueError, match="seven"):
            site.cluster.run_workload(CountWorkload)
    assert len(list_command_batches(site)) == 1
    assert list_measured_nodes(site) == []


def raise_key_error(*_):
    raise KeyError("size")


DEFECTIVE_METHODS = pytest.mark.parametrize("method", [raise_key_error, lambda *_: None])


@DEFECTIVE_METHODS
@pytest.mark.parametrize(("faults", "verdict"), [((), "incomplete"), (("xid@gpu02",), "rejected")])
def test_crashed_workload_report_keeps_the_reports_and_prevents_acceptance(
    registered, monkeypatch, tmp_path, method, faults, verdict
):
    monkeypatch.setattr(CountWorkload, "build_report", method)
    run = run_simulation(tmp_path, "hgx-h100", *faults)
    assert (run.verdict, run.status) == (verdict, 1)
    assert "The report of the workload 'count' crashed" in run.output
    assert run.report["metrics"]


@DEFECTIVE_METHODS
def test_crashed_review_is_unknown_and_keeps_a_failure(create_site, monkeypatch, method):
    monkeypatch.setattr(GpuStressWorkload, "review_result", method)
    review_result = create_site().cluster.load.review_result
    assert review_result(Result("load.cuda_runs", "gpu01", "passed")).outcome == "unknown"
    failure = review_result(Result("load.cuda_runs", "gpu01", "failed", (Finding("x", code="x"),)))
    assert failure.outcome == "failed"
    assert [finding.code for finding in failure.findings] == ["x", "check-crashed"]


def test_unregistered_workload_is_unknown(create_site):
    with pytest.raises(Unknown, match="CountWorkload is not registered"):
        create_site().cluster.run_workload(CountWorkload)


def test_workload_adds_faults_but_cannot_redefine_one(registered, monkeypatch):
    assert list_faults().keys() - FAULTS.keys() == {"miscount"}
    monkeypatch.setattr(CountWorkload, "faults", [Fault("xid", "gpu.xid", lambda machine: None)])
    with pytest.raises(InputError, match="redefines the fault 'xid'"):
        list_faults()
