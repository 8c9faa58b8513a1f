"""Interrupts the controller, or runs two concurrently, on real sshd hosts with fake GPUs."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.lab.common import block_on_fifo, make_key, wait_until, write
from tests.real_hosts.harness import create_cuda_harness, start_lab
from tests.running import (
    FinishedRun,
    build_environment,
    build_pytest_command,
    make_run_directory_path,
)

pytestmark = pytest.mark.server

BLOCKING_COMMAND = "cat /opt/gate"


@pytest.fixture(scope="module")
def lab():
    with start_lab(2) as lab:
        yield lab


@pytest.fixture
def rig(lab, tmp_path):
    return create_cuda_harness(lab, tmp_path, load={"matrix_time": "50ms"}, skip={})


class Controller:
    """Runs pytest in its own process group and with its own temporary directory."""

    def __init__(self, rig, *arguments):
        self.directory, self.temporary = (
            make_run_directory_path(rig.directory),
            rig.directory / "temporary",
        )
        self.temporary.mkdir()
        self._output = rig.directory / "output"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                build_pytest_command(self.directory, *arguments),
                cwd=rig.directory,
                env=build_environment(TMPDIR=str(self.temporary)),
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Under nohup too.
            )

    def wait_for(self, condition):
        def is_blocked():
            assert self.process.poll() is None, self._output.read_text()
            return condition()

        wait_until(is_blocked, "the run to block", 600)

    def send_signal(self, signal_number):
        """Send the signal; SIGINT and SIGHUP go to the process group, as from a terminal."""
        (os.killpg if signal_number in (signal.SIGINT, signal.SIGHUP) else os.kill)(
            self.process.pid, signal_number
        )

    def wait_for_exit(self):
        return FinishedRun(self.process.wait(600), self._output.read_text(), self.directory)

    def list_descendants(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                found += [path] * (f"TMPDIR={self.temporary}\0".encode() in path.read_bytes())
        return found


def start_unresponsive_host(rig, stack):
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server.setblocking(False)

    def accept_connection():
        with suppress(BlockingIOError):
            return stack.enter_context(server.accept()[0])

    empty, key = write(rig.directory / "empty", ""), rig.directory / "key"
    make_key(key)
    access = {"ssh_config": empty, "known_hosts": empty, "key": key}
    return {"nodes": [f"127.0.0.1:{server.getsockname()[1]}"], "access": access}, accept_connection


@contextmanager
def start_blocked_run(rig, stage, *arguments):
    with ExitStack() as stack:
        keys = {}
        if stage == "connecting":
            keys, has_reached_stage = start_unresponsive_host(rig, stack)
        else:
            name = "lib/gate" if stage == "GPU load" else "opt/gate"
            # node1 is evaluated first, and node2 must not answer the probe either.
            _, has_reached_stage = (
                stack.enter_context(block_on_fifo(rig.lab.get_root(node) / name))
                for node in ("node2", "node1")
            )
        if stage == "probe":
            keys = {"expect": {"tools": {"container": BLOCKING_COMMAND}}}
        elif stage == "node checks":
            suite = rig.directory / "test_site.py"
            suite.write_text(
                f"def test_waits(node):\n    node.run({BLOCKING_COMMAND!r}, timeout=3600)"
            )
            keys = {"suites": [suite]}
        access = {"connect_timeout": 1800, "probe_timeout": 1800, **keys.pop("access", {})}
        controller = Controller(rig, rig.write_site_target(access=access, **keys), *arguments)
        stack.callback(controller.process.kill)
        controller.wait_for(has_reached_stage)
        yield controller


def assert_clean_shutdown(rig, simulate, controller, signal_number):
    run = controller.wait_for_exit()
    if signal_number == signal.SIGKILL:
        assert sorted(path.name for path in run.directory.iterdir()) == ["evidence", "target.yaml"]
    else:
        assert (run.verdict, run.status) == ("incomplete", 2), run.output
        assert f"The run was interrupted by {signal_number.name}." in run.report["notes"]
        assert "accepted" not in run.report["nodes"].values()
        assert "Traceback" not in run.output
    wait_until(lambda: not controller.list_descendants(), "the workers to end", 300)
    assert all(path.name.startswith("pytest-of-") for path in controller.temporary.iterdir())
    rig.assert_no_trace()
    replay = simulate(
        run.directory / "target.yaml", f"--fabric-replay={run.directory}", simulated=False
    )
    assert replay.verdict == "incomplete", replay.output
    return replay


@pytest.mark.parametrize(
    ("stage", "signal_number", "workers"),
    [
        ("connecting", signal.SIGHUP, 0),
        ("probe", signal.SIGTERM, 1),
        ("node checks", signal.SIGINT, 1),
        ("node checks", signal.SIGKILL, 1),
        ("GPU load", signal.SIGINT, 0),
    ],
)
def test_a_stopped_run_leaves_its_evidence_and_nothing_else(
    rig, simulate, stage, signal_number, workers
):
    with start_blocked_run(rig, stage, f"-n{workers}") as controller:
        controller.send_signal(signal_number)
        replay = assert_clean_shutdown(rig, simulate, controller, signal_number)
    if stage in ("node checks", "GPU load"):
        assert ("gpu.count", "node2") in replay.get_results("passed")


def test_second_run_leaves_locked_nodes_unknown(rig):
    with start_blocked_run(rig, "GPU load") as first:
        second = rig.run()
        assert second.report["nodes"] == {"node1": "incomplete", "node2": "incomplete"}
        assert "another run of pytest-fabric is using the node" in second.output
        assert "stress" not in (second.directory / "evidence/journal.jsonl").read_text()
        assert rig.run("--fabric-level=quick").verdict == "partial"
        first.send_signal(signal.SIGKILL)
        rig.assert_no_trace()
    assert rig.run("-k", "test_idle").verdict == "partial"
