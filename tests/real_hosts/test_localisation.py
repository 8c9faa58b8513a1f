"""Tests fault isolation with real sshd and mpirun. sysfs, NVML and nccl-tests are fakes."""

import shutil

import pytest

from pytest_fabric.workloads.collectives.rails import TRAFFIC_COUNTER
from tests.lab.software import PROGRAMS
from tests.real_hosts.harness import YIELD_WHEN_IDLE, SshHarness, start_lab

pytestmark = pytest.mark.server
# On a node with /opt/slow, every run that uses mlx5_2 has half the bandwidth.
WRAPPER = """#!/bin/sh
case $1 in *_perf) ;; *) exec "$@" ;; esac
ports=$(echo "${NCCL_IB_HCA#=}" | sed 's/:1//g; s/,/ /g')
case $ports in
    mlx5_2) slow=/opt/slow/rail ;;
    *mlx5_2*) slow=/opt/slow/both ;;
esac
[ -d "$slow" ] || exec "$@"
shift
exec "$slow/all_reduce_perf" "$@"
"""


def test_slow_rail_is_isolated_in_four_rounds(tmp_path):
    expect = {"gpus": {"count": 2}, "rdma": {"devices": "mlx5_[1-2]"}}
    mpirun = {"mca": YIELD_WHEN_IDLE, "wrapper": ["sh", "/opt/rails.sh"]}
    nccl = {"engine": "nccl-tests", "env": {"NCCL_IB_HCA": None}, "mpirun": mpirun}
    with start_lab(4) as lab:
        harness = SshHarness(lab, tmp_path, extends="crusoe-a100", expect=expect, nccl=nccl)
        for node in lab.nodes:
            (lab.get_root(node) / "opt/rails.sh").write_text(WRAPPER)
            for counter in lab.get_root(node).glob(
                f"sys/class/infiniband/*/ports/1/{TRAFFIC_COUNTER}"
            ):
                counter.write_text("N/A (no PMA)\n")  # As on a virtual function.
        for name, gbs in (("rail", 12), ("both", 24)):
            slow = shutil.copytree(
                lab.get_root("node3") / PROGRAMS, lab.get_root("node3") / "opt/slow" / name
            )
            (slow / "fake_perf.conf").write_text(f"fabric {gbs}\n")
        run = harness.run()
        harness.assert_no_trace()
    failures = [(check, node, finding["device"]) for check, node, finding in run.get_findings()]
    assert failures == [("nccl.pair", "node3", "mlx5_2:1")], run.output
    assert "NCCL's log" in run.get_findings()[0][2]["next"]
    assert run.report["localisation"]["rounds"] == 4
    (healthy_nodes,) = {
        tuple(measurement["nodes"])
        for measurement in run.report["localisation"]["good"]
        if measurement["held"]
    }
    assert healthy_nodes == ("node1", "node2", "node4")
