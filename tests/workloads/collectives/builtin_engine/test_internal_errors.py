"""An exception in the built-in engine is an error of the run, not a failure of a node."""

import pytest

from pytest_fabric.rpc.rank_groups import RankGroupPool
from tests.lab.common import wait_until

pytestmark = pytest.mark.server


def test_exception_in_rank_is_an_error_with_traceback(harness):
    with harness.open_cluster() as cluster:
        cluster.prepare()
        (run,) = cluster.measure_runs(iterations=0)
    assert run["error"].startswith("the agent failed: ZeroDivisionError")
    assert "pytest_fabric.agent.rank" in run["traceback"]


def test_exception_for_one_node_ends_the_ranks_of_the_other(harness, monkeypatch):
    send_request = RankGroupPool.send_request

    def fail_on_second_node(pool, group, request, seconds=0):
        if (group.node, request["do"]) == ("gpu02", "measure"):
            raise KeyError("injected")
        return send_request(pool, group, request, seconds)

    monkeypatch.setattr(RankGroupPool, "send_request", fail_on_second_node)
    with harness.open_cluster() as cluster:
        cluster.prepare()
        (run,) = cluster.measure_runs()
        wait_until(lambda: not harness.list_rank_pids(), "the ranks to end")
    assert (run["error"], run["stopped"]) == ("pytest-fabric failed: KeyError: 'injected'", None)
    assert "in fail_on_second_node" in run["traceback"]
