"""Launches perftest over real sshd and TCP. ib_write_bw is a fake, since the lab has no RDMA."""

import json
import shlex
import shutil

import pytest

from tests.lab.common import describe_missing_programs, write
from tests.real_hosts.harness import SshHarness, start_lab
from tests.running import CHECKOUT

pytestmark = pytest.mark.server
FAKE_PROGRAM = CHECKOUT / "tests/lab/fake_write_bw.py"
PERFTEST = {"program": "/opt/perftest/ib_write_bw", "duration": 1}
SELECTION = ("-k", "test_rdma and (bandwidth or routes)")


@pytest.fixture(scope="module")
def shared_harness(tmp_path_factory):
    with start_lab(3) as lab:
        yield SshHarness(
            lab,
            tmp_path_factory.mktemp("perftest"),
            expect={
                "gpus": {"count": 1},
                "rdma": {"devices": "mlx5_[1-2]", "link": "roce", "rate": 200},
            },
            nccl={"env": {"NCCL_IB_TC": 106}},
            load={"perftest": PERFTEST},
        )


@pytest.fixture
def harness(shared_harness):
    for node in shared_harness.lab.nodes:
        directory = shared_harness.lab.get_root(node) / "opt/perftest"
        shutil.rmtree(directory, ignore_errors=True)
        write(directory / "ib_write_bw", FAKE_PROGRAM.read_text(), 0o755)
        write(directory / "calls", "", 0o666)
    yield shared_harness
    shared_harness.assert_no_trace()


def test_slow_receiver_is_reported_and_real_perftest_accepts_options(harness):
    if reason := describe_missing_programs("ib_write_bw"):
        pytest.skip(reason)
    write(harness.lab.get_root("node2") / "opt/perftest/mlx5_2", "195 96")
    run = harness.run(*SELECTION)
    ((check, node, finding),) = run.get_findings()
    assert (check, node, finding["device"]) == ("rdma.bandwidth", "node2", "mlx5_2:1")
    assert all(f"96 Gb/s from {other} to node2" in finding["found"] for other in ("node1", "node3"))
    assert not run.get_results("unknown"), run.output

    calls = set((harness.lab.get_root("node1") / "opt/perftest/calls").read_text().splitlines())
    assert any("10.77.0." in call and "--tclass=106" in call and "-x" in call for call in calls)
    for call in calls:
        output = harness.lab.run_shell(
            "node1", f"ib_write_bw {shlex.join(json.loads(call))} 2>&1 || true"
        )
        assert "Unable to find the Infiniband/RoCE device" in output  # The options were accepted.


def test_hang_is_unknown_and_leaves_no_process(harness):
    write(harness.lab.get_root("node1") / "opt/perftest/mlx5_1", "hang")
    run = harness.run(
        *SELECTION,
        "--fabric-nodes=node[1-2]",
        expect={"rdma": {"devices": "mlx5_1"}},
        access={"probe_timeout": 10},
    )
    assert run.verdict == "incomplete", run.output
    assert "did not end in time" in run.output


def test_missing_program_and_missing_cuda_support_are_unknown(harness):
    if reason := describe_missing_programs("ib_write_bw"):
        pytest.skip(reason)
    programs = {
        node: harness.lab.get_root(node) / "opt/perftest/ib_write_bw" for node in harness.lab.nodes
    }
    programs["node1"].unlink()
    write(programs["node2"], '#!/bin/sh\nexec /usr/bin/ib_write_bw "$@"\n', 0o755)
    run = harness.run(*SELECTION, load={"perftest": {"gpu_memory": True}})
    problems = {node: finding["problem"] for _, node, finding in run.get_findings("unknown")}
    assert "cannot be run" in problems["node1"]
    assert "has no --use_cuda_bus_id" in problems["node2"]
    assert "no peer" in problems["node3"]
    assert run.verdict == "incomplete"
