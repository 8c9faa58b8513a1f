"""Tests more than 64 hosts, where Open MPI uses a tree launch by default."""

import pytest

from tests.real_hosts.harness import start_lab
from tests.real_hosts.test_launcher import ONE_RUN, create_harness

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def large_lab():
    with start_lab(70, only_first_logs_in=True) as lab:
        yield lab


@pytest.mark.parametrize("version", [4, 5])
def test_more_than_64_hosts_need_ssh_from_the_first_alone(large_lab, tmp_path, version):
    harness = create_harness(large_lab, tmp_path, version)
    skip = {**ONE_RUN, "host.clock": "the hosts crowd one machine"}
    run = harness.run(skip=skip, nccl={"tests": [{"min_busbw": {"2G": 10}}]})
    assert run.verdict == "accepted", run.output
    assert [len(measurement["nodes"]) for measurement in run.report["measurements"]] == [70]
