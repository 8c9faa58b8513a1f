"""Disconnects nodes and the jump host during a request that blocks until the disconnect."""

import signal
from contextlib import closing, contextmanager

import pytest

from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.pool import AgentPool
from tests.lab import hung_ranks, software
from tests.lab.common import wait_until, write
from tests.lab.hosts import HEAD
from tests.real_hosts.harness import MCA, NO_CUDA, ONE_GPU, QUICK, SshHarness, start_lab
from tests.workloads.collectives.builtin_engine.harness import build_library

pytestmark = pytest.mark.server
ONLY_PAIRS = {**NO_CUDA, "nccl.all_nodes": "not the subject", "nccl.ring": "the same"}
JUMP_HOST_DIED = "the connection was lost: at jump host lab@head"


@pytest.fixture
def lab():
    with start_lab(4) as lab:
        yield lab


@pytest.fixture
def harness(lab, tmp_path):
    nccl = {"engine": "nccl-tests", "mpirun": {"mca": MCA}}
    return SshHarness(lab, tmp_path, expect=ONE_GPU, nccl=nccl, skip=ONLY_PAIRS)


def assert_only_lost_node_is_incomplete(run, lost_node, cause):
    assert run.verdict == "incomplete", run.output
    nodes = run.report["nodes"]
    assert {node for node in nodes if nodes[node] != "accepted"} == {lost_node}, run.output
    assert ("nccl.pair", lost_node) in run.get_results("unknown")
    assert cause in run.output


def test_next_node_launches_when_the_first_is_unresponsive(lab, harness):
    software.install_nccl_tests(lab.get_root("node1"), hang=1)
    with harness.run_in_background(access={"connect_timeout": 10}) as run:
        hung_ranks.wait_for_hang(lab.get_root("node1"), harness.controller, 1)
        lab.signal("node1", "STOP", frozen := lab.run_shell("node1", "pgrep -u lab").split())
    assert_only_lost_node_is_incomplete(run, "node1", "no response for 10 s")
    for node in lab.nodes[1:]:
        wait_until(
            lambda node=node: "orted" not in str(lab.list_processes(node)), "its daemon to end"
        )
    lab.signal("node1", "CONT", frozen)
    harness.assert_no_trace()


def test_a_node_drops_under_mpirun(lab, harness):
    software.install_nccl_tests(lab.get_root("node4"), hang=1)
    with harness.run_in_background() as run:
        hung_ranks.wait_for_hang(lab.get_root("node4"), harness.controller, 1)
        lab.signal("node4", "KILL", lab.list_session_pids("node4"))
    assert_only_lost_node_is_incomplete(run, "node4", "the connection was lost")
    interrupted = next(
        measurement for measurement in run.report["measurements"] if "node4" in measurement["nodes"]
    )
    assert (run.directory / interrupted["log"]).exists()
    harness.assert_no_trace()


@contextmanager
def inject_builtin_engine_hang(lab, harness):
    for name, library in (("cuda", "libcuda.so.1"), ("nccl", "libnccl.so.2")):
        build_library(name, lab.shared / library)
    for node in lab.nodes:
        harness.set_login_script(
            node, f"export LD_LIBRARY_PATH+=:{lab.shared} {'FAKE_FAULTY=1' * (node == 'node4')}"
        )
    env = {"FAKE_CONTEXTS": "/run/lock", "FAKE_GROUPS": lab.shared, "FAKE_FAULT": "hang 1"}
    for node in lab.nodes:
        lab.run_shell(node, "mkdir -m 1777 /run/lock")
    test = {"min_busbw": {"1M": 1e-5}}  # On shared hardware, pair runs also use this size.
    sizes = {"min": "512K", "max": "1M"}
    nccl = {"engine": "builtin", "env": env, "sizes": sizes, "iterations": 1, "tests": [test]}
    with harness.run_in_background(nccl=nccl, shared_hardware=True) as run:
        harness.wait_for(lambda: lab.run_shell("node4", "ls /run/lock"), "a rank")
        yield run


def test_a_node_drops_under_the_built_in_engine(lab, harness):
    with inject_builtin_engine_hang(lab, harness) as run:
        lab.signal("node4", "KILL", lab.list_session_pids("node4"))
    assert_only_lost_node_is_incomplete(run, "node4", "the connection was lost")
    harness.assert_no_trace()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_a_run_that_is_stopped_leaves_no_rank_of_the_built_in_engine(lab, harness, stop):
    with inject_builtin_engine_hang(lab, harness) as run:
        harness.controller.send_signal(stop)
    if stop == signal.SIGINT:
        assert (run.verdict, run.status, run.get_results("failed")) == ("incomplete", 2, {}), (
            run.output
        )
    harness.assert_no_trace()


def test_the_jump_host_dies_during_the_probe(lab, harness):
    harness.set_login_script("node2", "PATH=/opt:$PATH")
    write(lab.get_root("node2") / "opt/nv-fabricmanager", "#!/bin/sh\nexec sleep 600\n", 0o755)
    with harness.run_in_background(
        QUICK, nodes=["node2"], access={"jump": HEAD, "probe_timeout": 600}
    ) as run:
        harness.wait_for(lambda: "sleep 600" in lab.list_processes("node2"), "the probe")
        lab.signal(HEAD, "KILL", lab.list_session_pids(HEAD))
    assert run.verdict == "incomplete"
    assert JUMP_HOST_DIED in run.output
    harness.assert_no_trace()


def test_jump_host_loss_during_load_rejects_no_node(lab, harness):
    software.install_nccl_tests(lab.get_root("node2"), hang=1)
    # The MPI daemon then takes 4 s to kill the rank before it removes its session directory.
    slow_to_end = {"mpirun": {"mca": {"odls_base_sigkill_timeout": 2}}}
    with harness.run_in_background(
        nodes=["node1", "node2"], access={"jump": HEAD}, nccl=slow_to_end
    ) as run:
        hung_ranks.wait_for_hang(lab.get_root("node2"), harness.controller, 1)
        lab.stop_sshd(HEAD)
        lab.signal(HEAD, "KILL", lab.list_session_pids(HEAD))
    assert run.report["nodes"] == {"node1": "incomplete", "node2": "incomplete"}, run.output
    assert JUMP_HOST_DIED in run.output
    assert ("rdma.port_rate", "node2") in run.get_results("passed")
    harness.assert_no_trace()


def test_idle_node_is_reconnected_unless_it_has_restarted(lab):
    access = AccessConfig(ssh_config=lab.ssh_config, connect_timeout="120")

    def drop():
        lab.signal("node1", "KILL", lab.list_session_pids("node1"))
        wait_until(agents._clients["node1"].closed.is_set, "the loss to be seen")

    with closing(AgentPool(SshTransport(access), [Host("node1", "node1")], access)) as agents:
        assert "error" not in agents.probe("node1", {})
        drop()
        assert "error" not in agents.probe("node1", {})
        drop()
        write(lab.get_root("node1") / "proc/sys/kernel/random/boot_id", "another\n")
        assert agents.probe("node1", {})["error"] == "the node restarted during the run"
