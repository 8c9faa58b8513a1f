"""Equal perftest findings of several nodes are printed once."""

from pytest_fabric.simulator.faults import FAULTS
from tests.running import run_simulation


def test_inconclusive_pairs_share_one_problem(tmp_path):
    fault = FAULTS["rdma-writes-slow"]
    run = run_simulation(tmp_path, fault.target, f"{fault.name}@gpu[01-04]")
    findings = [f for check, _, f in run.get_findings("unknown") if check == "rdma.bandwidth"]
    assert len(findings) >= 4
    assert len({finding["problem"] for finding in findings}) == 1
    assert all("Gb/s from gpu0" in finding["next"] for finding in findings)
