"""Tests the selection of an engine, and the search for its libraries."""

import shutil
import sys
from ctypes.util import find_library

import pytest

from pytest_fabric.core.requests import PreflightRequest
from pytest_fabric.workloads.collectives.engine_selection import EngineSelector
from tests.hardware.test_agent import find_python_3_6
from tests.lab.common import write
from tests.workloads.collectives.builtin_engine.harness import (
    NODES,
    PAIR,
    build_library,
    build_request,
    parse_run_log,
)

pytestmark = pytest.mark.server

NO_TESTS = {"engine": "auto", "programs": "/absent"}


def get_used_library(cluster):
    assert cluster.prepare()["problems"] == {}
    (run,) = cluster.measure_runs()
    assert parse_run_log(run).valid
    return run["log"].splitlines()[1].partition(" from ")[2]


def test_auto_takes_the_built_in_engine_without_nccl_tests(harness):
    with harness.open_cluster(nccl=NO_TESTS) as cluster:
        assert get_used_library(cluster) == str(harness.nccl)


class FakeNcclTestsEngine:
    """An nccl-tests engine that can launch on every node except `ineligible_nodes`."""

    def __init__(self, *ineligible_nodes):
        self.problems = {node: ["it is missing", "Install it."] for node in ineligible_nodes}

    def prepare(self, request):
        problems = {
            node: problem for node, problem in self.problems.items() if node in request.nodes
        }
        return {"engine": "nccl-tests", "problems": problems}

    def measure(self, request):
        return {"engine": "nccl-tests"}


def test_auto_selects_an_engine_per_node_set(harness):
    with harness.open_cluster(nccl={"engine": "auto"}) as cluster:
        engine = EngineSelector(cluster.target, cluster._agents, FakeNcclTestsEngine("gpu02"))
        for nodes in (PAIR, NODES[2:]):
            assert engine.prepare(PreflightRequest(nodes, ("all_reduce",)))["problems"] == {}
        used = [
            engine.measure(build_request(groups=(nodes,)))["engine"] for nodes in (PAIR, NODES[2:])
        ]
    assert used == ["builtin", "nccl-tests"]


def test_missing_prerequisites_of_both_engines_are_reported(harness):
    unloadable = write(harness.directory / "broken/libnccl.so.2", "not a library")
    with harness.open_cluster(nccl={**NO_TESTS, "libraries": unloadable.parent}) as cluster:
        problems = cluster.prepare()["problems"]
    assert list(problems) == list(PAIR)
    for reason, next_step in problems.values():
        assert reason.startswith("for nccl-tests, ")
        assert f"{unloadable} cannot be loaded" in reason
        assert "access.stage" in next_step


def test_a_driver_that_cannot_start_is_named(harness):
    with harness.open_cluster(nccl={"env": {"FAKE_CUDA_INIT": 802}}) as cluster:
        reason, _ = cluster.prepare()["problems"]["gpu01"]
    assert "cuInit: CUDA_ERROR_SYSTEM_NOT_READY (802)" in reason


def test_node_with_different_nccl_version_is_excluded(harness):
    old = build_library("nccl", harness.directory / "old/libnccl.so.2.18.5", "-DVERSION=21805")
    groups = {"old": {"nodes": "gpu01", "nccl": {"libraries": old}}}
    with harness.open_cluster(groups=groups) as cluster:
        problems = cluster.prepare(NODES)["problems"]
    assert {node: problem[0] for node, problem in problems.items()} == {
        "gpu01": "NCCL version is 2.18.5, but 2.28.3 on most nodes"
    }


@pytest.mark.skipif(find_library("nccl") is not None, reason="the system's NCCL comes first")
def test_a_wheel_beside_the_node_s_python_is_found(harness):
    wheel = harness.directory / "venv/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2"
    shutil.copytree(harness.nccl.parent, wheel.parent)
    (python := harness.directory / "venv/bin/python").parent.mkdir()
    python.symlink_to(sys._base_executable)
    with harness.open_cluster(access={"python": python}, nccl={"libraries": []}) as cluster:
        assert get_used_library(cluster) == str(wheel)


@pytest.mark.parametrize("via", ["ssh", "local"])
def test_staged_nccl_is_used_and_removed(harness, monkeypatch, via):
    for name, value in harness.env.items():
        monkeypatch.setenv(name, str(value))
    access = {"via": via, "stage": "../nccl/libnccl.so.2"}  # As seen from the target's file.
    nodes = PAIR if via == "ssh" else PAIR[:1]
    with harness.open_cluster(nodes=nodes, access=access, nccl={"libraries": []}) as cluster:
        assert cluster.prepare(nodes)["problems"] == {}
        (run,) = cluster.measure_runs(groups=(nodes,), gpus=2)
    assert parse_run_log(run).valid
    assert f"from {harness.temporary_directory}/pytest-fabric-" in run["log"]
    assert not list(harness.temporary_directory.iterdir())


def test_python_3_6_is_enough(harness):
    with harness.open_cluster(
        access={"python": find_python_3_6()}, nccl={"env": {"SITE": "Köln"}}
    ) as cluster:
        assert get_used_library(cluster) == str(harness.nccl)
