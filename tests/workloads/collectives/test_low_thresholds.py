"""A configured threshold below the derived one neither masks a fault nor fails equal nodes."""

import pytest

from tests.workloads.collectives.harness import CollectiveHarness

SLOW_LINK = "slow-link@gpu02/mlx5_3"
SLOW_LINK_FAILURE = ("nccl.pair", "gpu02", "mlx5_3:1")
LOW_THRESHOLDS = {
    "cluster-180": [{"min_busbw": {"2G": 180}}],
    "cluster-10": [{"min_busbw": {"1G": 10}}],
    "pairs": [{"scope": "pairs", "algorithm": "Ring", "min_busbw": {"2G": 10}}, {}],
    "node": [{"scope": "node", "min_busbw": {"2G": 10}}, {"min_busbw": {"2G": 10}}],
}


def create_harness(directory, *faults, threshold="cluster-10", **keys):
    keys = {"extends": "hgx-h200", "nccl": {"tests": LOW_THRESHOLDS[threshold]}, **keys}
    return CollectiveHarness(directory, *faults, **keys)


def scale_rail_speeds(harness, fraction):
    for machine in harness.machines.values():
        speeds = machine.rail_speeds
        speeds.update({port: fraction * speeds.get(port, 1) for port in machine.group.ports})
    return harness


@pytest.mark.parametrize("threshold", LOW_THRESHOLDS)
@pytest.mark.parametrize(
    ("node_count", "fault"),
    [
        (2, SLOW_LINK),
        (3, SLOW_LINK),
        (4, SLOW_LINK),
        (4, "slow-link@gpu[01-04]/mlx5_3"),
        (4, "slow-nvlink@gpu02"),
        (4, "slow-ring@gpu02"),
        (6, "slow-spine@gpu01"),
    ],
)
def test_low_threshold_hides_no_failure(tmp_path, threshold, node_count, fault):
    nodes = f"gpu[01-{node_count:02}]"
    default = CollectiveHarness(tmp_path, fault, extends="hgx-h200", nodes=nodes).run()
    expected = {failure for failure in default.failures if failure[0] != "nccl.all_nodes"}
    actual = create_harness(tmp_path, fault, threshold=threshold, nodes=nodes).run().failures
    assert expected
    assert expected <= actual
    assert {node for _, node, _ in actual} <= {None, *(node for _, node, _ in expected)}


@pytest.mark.parametrize("node_count", [2, 5])
@pytest.mark.parametrize("fraction", [1, 0.81, 0.55])
@pytest.mark.parametrize("oversubscription", [1, 2])
def test_equal_nodes_above_the_configured_threshold_pass(
    tmp_path, node_count, fraction, oversubscription
):
    expect = {"rdma": {"oversubscription": oversubscription}}
    harness = create_harness(tmp_path, nodes=f"gpu[01-{node_count:02}]", expect=expect)
    scale_rail_speeds(harness, fraction).run()
    assert harness.filter_by_outcome("passed") == set(harness.results)


def test_healthy_cluster_needs_no_baseline_measurement(tmp_path):
    default = CollectiveHarness(tmp_path, extends="hgx-h200").run()
    assert len(create_harness(tmp_path).run().request_batches) == len(default.request_batches)


@pytest.mark.parametrize("node_count", [3, 6])
def test_slow_link_is_named_among_nodes_below_the_derived_threshold(tmp_path, node_count):
    harness = create_harness(tmp_path, SLOW_LINK, nodes=f"gpu[01-{node_count:02}]")
    assert scale_rail_speeds(harness, 0.6).run().failures == {SLOW_LINK_FAILURE}


def test_slow_link_is_named_without_a_derived_threshold(tmp_path):
    gpus, rdma = {"model": "Z9000", "count": 8}, {"devices": "mlx5_[0-7]", "rate": 25}
    keys = {"extends": None, "expect": {"gpus": gpus, "rdma": rdma}}
    assert not create_harness(tmp_path, **keys).run().failures
    assert create_harness(tmp_path, SLOW_LINK, **keys).run().failures == {SLOW_LINK_FAILURE}


def test_unequal_pairs_on_shared_hardware_over_sockets_pass(tmp_path):
    nccl = {"tests": [{"min_busbw": {"2G": 0.1}}]}
    keys = {"extends": "deepops-slurm-ethernet", "shared_hardware": True, "nccl": nccl}
    harness = CollectiveHarness(tmp_path, **keys)
    harness.machines["gpu02"].slowdown = lambda nodes, ring: 0.2
    assert harness.run().filter_by_outcome("passed") == set(harness.results)


def test_outlier_pair_above_the_derived_threshold_fails(tmp_path):
    harness = CollectiveHarness(tmp_path, extends="hgx-h200")
    for machine in harness.machines.values():  # Faster than the hardware that the target states.
        machine.slowdown = lambda nodes, ring: 0.9 if set(nodes) == {"gpu01", "gpu02"} else 1.3
    findings = harness.run().results["nccl.pairs", None].findings
    assert [(finding.severity, finding.device) for finding in findings] == [
        ("failed", "gpu[01-02]")
    ]
