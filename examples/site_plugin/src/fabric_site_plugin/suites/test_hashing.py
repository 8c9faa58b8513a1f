"""The check of the hashing workload."""

import pytest
from fabric_site_plugin.workload import HashingWorkload

from pytest_fabric.cluster import Cluster, Findings, Node


@pytest.mark.load
@pytest.mark.workload("hashing")
@pytest.mark.expects("hashing.min_throughput")
@pytest.mark.verifies("hashing.min_throughput", unit="GB/s")
def test_throughput(node: Node, cluster: Cluster, findings: Findings) -> None:
    """The SHA-256 throughput of one CPU core meets the threshold."""
    throughput_gbs = cluster.run_workload(HashingWorkload).get_result(node)
    minimum_gbs = node.promised("hashing.min_throughput")
    if throughput_gbs < minimum_gbs:
        findings.add(
            "SHA-256 throughput is below the minimum",
            found=f"{throughput_gbs:.2f} GB/s",
            expected=f"at least {minimum_gbs:g} GB/s",
            next_step="Check the CPU frequency governor, the power cap and the cooling.",
            code="sha256-below-threshold",
        )
