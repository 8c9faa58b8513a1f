"""Tests the limit on the number of threads that run concurrent requests."""

import threading

from pytest_fabric.core.threads import map_concurrently, run_groups


def test_jobs_beyond_the_limit_are_queued():
    barrier = threading.Barrier(3, timeout=30)

    def run_job(index):
        barrier.wait()
        return {"index": index, "thread": threading.current_thread()}

    responses = map_concurrently(run_job, range(12), max_threads=3)
    assert [response["index"] for response in responses] == list(range(12))
    assert len({response["thread"] for response in responses}) == 3


def test_measurement_groups_run_simultaneously_beyond_the_default_limit(monkeypatch):
    monkeypatch.setitem(map_concurrently.__kwdefaults__, "max_threads", 2)
    barrier = threading.Barrier(5, timeout=30)
    responses = run_groups(lambda _: {"arrival": barrier.wait()}, range(5))
    assert {response.get("arrival") for response in responses} == set(range(5))
