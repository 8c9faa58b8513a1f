"""Tests the relay step with a fake srun that interleaves the output of its tasks."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pytest_fabric.backends.local.transport import LocalPipe
from pytest_fabric.backends.slurm.relay_step import RelayStep, render_task_script

NODES = ("n1", "n10", "n2")


def start_step(nodes, python=sys.executable):
    tasks = " ".join(f'>(SLURMD_NODENAME={node} bash -c "$0" >&4)' for node in nodes)
    srun = f"exec 4>&1; echo 'srun: a message'; exec tee {tasks} >/dev/null 4>&-"
    return closing(RelayStep(LocalPipe(["bash", "-c", srun, render_task_script(python)]), nodes))


def test_pipes_stay_separate_when_chunk_cache_overflows():
    shared = [os.urandom(3000) for _ in range(150)]  # Exceeds the nodes' chunk cache.

    def is_echoed(node):
        assert step.wait_for_relay(node, 60) is None
        sent = [*shared, node.encode() + b"\n\0", *shared[:3]]
        pipe = step.open(node, ["head", "-c", str(sum(map(len, sent)))])
        for chunk in sent:
            pipe.send(chunk)
        return b"".join(iter(pipe.receive, b"")) == b"".join(sent)

    with start_step(NODES) as step, ThreadPoolExecutor() as threads:
        assert all(threads.map(is_echoed, NODES))
    assert step.srun_output == "srun: a message"


def test_failed_program_reports_its_stderr():
    with start_step(["n1"]) as step:
        for argv, expected in ((["sh", "-c", "echo broken >&2"], "broken"), (["/none"], "No such")):
            pipe = step.open("n1", argv)
            assert pipe.receive() == b""
            assert expected in pipe.read_stderr_tail()


def test_unbounded_output_stops_when_pipe_is_closed(tmp_path):
    os.mkfifo(ended := tmp_path / "ended")
    with start_step(["n1"]) as step:
        pipe = step.open("n1", ["sh", "-c", 'yes; echo stopped >"$0"', str(ended)])
        assert pipe.receive()
        pipe.close()
        assert ended.read_text() == "stopped\n"


def test_missing_python_is_reported():
    with start_step(["n1"], "python0") as step:
        assert "python0: command not found" in step.wait_for_relay("n1", 60)
