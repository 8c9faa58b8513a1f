from datetime import date

import pytest

from pytest_fabric.evidence.journal import Journal
from pytest_fabric.evidence.metadata import RunMetadata
from pytest_fabric.evidence.recorder import Recorder
from pytest_fabric.runner.cluster import Cluster
from pytest_fabric.runner.target_loading import open_target
from pytest_fabric.simulator.cluster import SimulatedCluster
from tests.running import make_run_directory_path, write_target


class SimulatedSite:
    """A simulated cluster. `modify_response(request, response)` may change any response."""

    def __init__(self, directory, level, keys):
        self.target = open_target(str(write_target(directory, **keys)))
        self.simulated = SimulatedCluster(self.target)
        self.machines = self.simulated.machines
        self.requests, self.batches = [], []
        self.modify_response = lambda request, response: response
        journal = Journal.create(
            make_run_directory_path(directory), RunMetadata.model_construct(), self.target.redact
        )
        self.cluster = Cluster(self.target, Recorder(journal, self), date.today(), level)

    def execute(self, requests, deliver):
        self.requests += requests
        self.batches.append(requests)
        self.simulated.execute(
            requests, lambda r, response: deliver(r, self.modify_response(r, response))
        )

    def get_result(self, check, node="gpu01"):
        return self.cluster.evaluator.get_result(f"load.{check}", node)

    def list_results(self):
        evaluator = self.cluster.evaluator
        return [
            evaluator.get_result(check.id, node)
            for check in evaluator.checks.values()
            for node in (self.target.nodes if check.per_node else [None])
            if check.id.startswith("load.") and evaluator.is_in_scope(check, node)
        ]

    def collect_findings(self):
        return {
            (result.check.removeprefix("load."), result.node, finding.device, finding.severity)
            for result in self.list_results()
            for finding in result.findings
        }


@pytest.fixture
def create_site(tmp_path):
    def create(level="standard", **keys):
        return SimulatedSite(
            tmp_path, level, {"extends": "dgx-a100", "nodes": "gpu[01-03]", **keys}
        )

    return create
