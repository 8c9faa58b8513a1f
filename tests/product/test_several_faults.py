"""With several faults at once, none masks another or is attributed to a healthy node."""

import random

import pytest

from pytest_fabric.runner.checks import get_shipped_checks
from pytest_fabric.simulator.faults import FAULTS
from tests.running import run_simulation

NODES = [f"gpu0{number}" for number in range(1, 7)]


@pytest.mark.parametrize("seed", range(12))
def test_only_faulty_nodes_are_rejected(tmp_path, seed):
    generator, checks = random.Random(seed), get_shipped_checks()
    node_faults = [
        f for f in FAULTS.values() if f.target == "crusoe-a100" and checks[f.check].per_node
    ]
    under_load = [fault for fault in node_faults if checks[fault.check].load]
    faults = [generator.choice(node_faults), *generator.sample(under_load, 2)]
    fault_by_node = dict(zip(generator.sample(NODES, 3), faults, strict=True))
    options = [f"{fault.name}@{node}" for node, fault in fault_by_node.items()]
    run = run_simulation(tmp_path, "crusoe-a100", *options, nodes="gpu[01-06]")
    assert run.verdict == "rejected", run.output
    status_by_node = run.report["nodes"]
    assert "accepted" not in {status_by_node[node] for node in fault_by_node}, run.output
    rejected_nodes = {node for node in NODES if status_by_node[node] == "rejected"}
    assert rejected_nodes <= fault_by_node.keys(), run.output
