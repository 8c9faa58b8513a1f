"""Which non-critical BMC sensor states fail a node."""

import pytest

from pytest_fabric.simulator.machine import make_command_result
from tests.product.test_node_checks import SimulatedNodes


@pytest.mark.parametrize(
    ("status", "reading", "outcome"),
    [
        ("ok", "Presence detected, Predictive failure", "failed"),
        ("ok", "Redundancy Degraded", "failed"),
        ("ok", "Throttled", "failed"),
        ("unc", "41 degrees C", "warning"),
        ("ok", "Log full", "warning"),
    ],
)
def test_degraded_component_fails_and_margin_warns(tmp_path, status, reading, outcome):
    nodes = SimulatedNodes(tmp_path, extends="hgx-h100", expect={"tools": {"ipmi": True}})
    row = f"Sensor 1         | C8h | {status:3} | 10.1 | {reading}\n"
    nodes.machines["b"].command_results["ipmitool sdr"] = make_command_result(row)
    assert nodes.get_outcomes("host.sensors") == ["passed", outcome, "passed"]
