"""The finished slices of an interrupted burn-in are evaluated."""

import pytest

from pytest_fabric.core.requests import ProbeRequest

FAILURE = ("load.burn_in_gpus", "gpu02")


@pytest.fixture
def interrupted(site):
    def interrupt(request, response):
        if isinstance(request, ProbeRequest) and (request.phase, request.node) == (
            "burn-in 4",
            "gpu02",
        ):
            raise KeyboardInterrupt
        return response

    site.mutate_response = interrupt
    run = site.run("--fabric-level=burn-in", faults=["corruption-when-hot@gpu02/GPU1"])
    site.mutate_response = lambda request, response: response
    return run


def test_interrupted_run_reports_the_wrong_results(site, interrupted):
    assert (interrupted.verdict, interrupted.status) == ("rejected", 2), interrupted.output
    assert [(c, n, f["device"]) for c, n, f in interrupted.get_findings()] == [(*FAILURE, "GPU1")]
    assert interrupted.report["nodes"]["gpu01"] == "incomplete"
    assert set(site.replay(interrupted).get_results("failed")) == {FAILURE}


@pytest.mark.parametrize("was_killed", [False, True])
def test_retest_without_the_burn_in_is_not_accepted(site, interrupted, was_killed):
    if was_killed:
        (interrupted.directory / "report.json").unlink()
    retest = site.retest(interrupted, "--fabric-level=standard")
    assert retest.verdict == "partial"
    assert "load.burn_in_gpus failed before" in retest.output
