"""A burn-in on real sshd hosts that loses a connection or its controller. The hardware is fake."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab.common import block_on_fifo
from tests.real_hosts.harness import create_cuda_harness, start_lab

pytestmark = pytest.mark.server


def find_proxy_pid(node, parent):
    """Return the pid of the proxy process through which `parent` is connected to `node`."""
    for children_file in Path(f"/proc/{parent}/task").glob("*/children"):
        for child in children_file.read_text().split():
            if node in Path(f"/proc/{child}/cmdline").read_text():
                return int(child)
    raise LookupError(f"there is no connection to {node}")


@contextmanager
def run_burn_in(lab, directory, **burn_in):
    """Yield the harness and the run once node2 is about to start its second slice of load."""
    harness = create_cuda_harness(
        lab,
        directory,
        load={"matrix_time": "50ms", "burn_in": burn_in},
        skip={"nccl.*": "only the burn-in's all-reduce matters here"},
    )
    with harness.run_in_background() as run:
        journal = run.directory / "evidence/journal.jsonl"
        while True:  # Each load blocks on the FIFO, so that the test does not race it.
            with block_on_fifo(lab.get_root("node2") / "lib/gate") as is_waiting:
                harness.wait_for(is_waiting, "a load")
                if "before burn-in 2 0" in journal.read_text():
                    yield harness, run
                    break


def get_gaps(run, node, reason):
    gaps = run.report["load"]["burn_in"]["nodes"][node]["gaps"]
    return [gap for gap in gaps if reason in gap["why"]]


@pytest.fixture
def lab():
    with start_lab(2) as lab:
        yield lab


def test_outage_shorter_than_max_gap_is_recorded_and_passes(lab, tmp_path):
    # Half a slice is longer than max_gap, and the outage is not.
    with run_burn_in(lab, tmp_path, duration="20s", max_gap="2s") as (harness, run):
        os.kill(find_proxy_pid("node2", harness.controller.pid), signal.SIGKILL)
    assert run.verdict == "accepted", run.output
    assert [len(get_gaps(run, node, "lost")) for node in lab.nodes] == [0, 1]
    assert run.report["load"]["burn_in"]["nodes"]["node2"]["tested_seconds"] >= 20
    harness.assert_no_trace()


def test_outage_longer_than_max_gap_fails_though_the_node_returns(lab, tmp_path):
    with run_burn_in(lab, tmp_path, duration="60s", max_gap="3s") as (harness, run):
        harness.set_login_script("node2", f"(( $(date +%s) > {time.time() + 12:.0f} )) || exit 1")
        os.kill(find_proxy_pid("node2", harness.controller.pid), signal.SIGKILL)
    assert set(run.get_results("failed")) == {("load.burn_in_time", "node2")}, run.output
    (gap,) = get_gaps(run, "node2", "lost")
    assert gap["seconds"] > 3


def test_controller_pause_is_a_gap_and_fails_no_node(lab, tmp_path):
    with run_burn_in(lab, tmp_path, duration="8s", max_gap="2s") as (harness, run):
        harness.controller.send_signal(signal.SIGSTOP)
        threading.Timer(20, harness.controller.send_signal, [signal.SIGCONT]).start()
    assert (run.verdict, run.get_results("failed")) == ("incomplete", {}), run.output
    for node in lab.nodes:
        assert get_gaps(run, node, "paused")[0]["seconds"] > 2
