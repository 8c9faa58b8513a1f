"""Tests the parts of the `Backend` protocol that do not depend on one backend or workload."""

from contextlib import closing

import pytest

from pytest_fabric.backends.jobs import JobSpec, ProgramSpec
from pytest_fabric.backends.selection import get_access_backend, get_backend, list_active_backends
from pytest_fabric.config.loader import load_target
from pytest_fabric.core.requests import SchedulerQuery
from pytest_fabric.rpc.pool import AgentPool
from tests.lab.common import describe_missing_programs
from tests.running import run_pytest, write_target


@pytest.mark.parametrize(
    ("keys", "expected_names"),
    [
        ({}, ["ssh"]),
        ({"access": {"via": "slurm"}}, ["slurm"]),
        ({"slurm": {}}, ["ssh", "slurm"]),
        ({"groups": {"gpu": {"nodes": "n2", "slurm": {"affinity": True}}}}, ["ssh", "slurm"]),
    ],
)
def test_backend_is_active_through_access_or_its_section(tmp_path, keys, expected_names):
    target = load_target(str(write_target(tmp_path, nodes="n[1-2]", **keys)))
    assert list_active_backends(target) == list(map(get_backend, expected_names))


def test_backend_without_queries_returns_an_error():
    backend, query = get_backend("local"), SchedulerQuery("local", "nodes")
    expected = {"error": "the backend 'local' has no query 'nodes'"}
    assert backend.open_session(load_target("local"), print).query(query) == expected
    assert backend.simulate_query({}, query) == expected


@pytest.mark.skipif(bool(describe_missing_programs("mpirun")), reason="needs Open MPI")
def test_default_launcher_runs_an_arbitrary_program():
    target = load_target("local")
    nodes, session = target.nodes, get_access_backend(target).open_session(target, print)
    shell = ProgramSpec("shell", ("/absent/sh", "sh"), "sh was not found", "Install it.")
    absent = ProgramSpec("absent", ("/absent/program",), "it was not found", "Install it.")
    agents = AgentPool(session.create_transport(), target.hosts, target.settings.access)
    with closing(session), closing(agents):
        launcher = session.create_launcher(agents)
        assert launcher.prepare(nodes, [absent]).errors[nodes[0]].reason == "it was not found"
        shell_path = launcher.prepare(nodes, [shell]).program_paths[nodes[0]]["shell"]
        command = (shell_path, "-c", 'echo "rank $OMPI_COMM_WORLD_RANK: $MESSAGE"')
        response = launcher.launch_job(JobSpec(nodes, 2, command, {"MESSAGE": "a 'b'"}, 60))
    assert response["status"] == 0, response
    assert {"rank 0: a 'b'", "rank 1: a 'b'"} <= set(response["log"].splitlines())


@pytest.mark.parametrize(
    ("nodes", "options", "location"),
    [("n[1-2]", [], "site.yaml:"), (None, ["--fabric-nodes=n[1-2]"], "--fabric-nodes")],
)
def test_local_backend_rejects_several_nodes(tmp_path, nodes, options, location):
    target = write_target(tmp_path, nodes=nodes, access={"via": "local"})
    run = run_pytest(tmp_path, f"--target={target}", *options)
    assert run.status == 4
    assert location in run.output
    assert "access.via: local reaches one node" in run.output
