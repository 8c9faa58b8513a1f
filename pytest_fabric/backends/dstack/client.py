"""Wraps the dstack CLI, which supports a timeout and keeps the token out of this process."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pytest_fabric.backends.dstack.config import DstackConfig
from pytest_fabric.backends.dstack.configurations import Configuration
from pytest_fabric.backends.dstack.parse import DstackFleet, DstackTask, parse_response
from pytest_fabric.backends.yaml_format import dump_yaml
from pytest_fabric.core.errors import Unknown

_SSH_CONFIG = ".dstack/ssh/config"
_RUNNER_PORT = 10999
_PLAIN_OUTPUT = {"NO_COLOR": "1", "COLUMNS": "1000", "PYTHONUNBUFFERED": "1"}
_CLI_NEXT_STEP = "Check that `dstack ps` works here, with the same project."


class DstackNotFoundError(Unknown):
    """The dstack server has no run or fleet with the requested name."""


def find_program(name: str) -> str | None:
    """Search PATH for `name`, then the scripts directory of this Python environment."""
    name = os.path.expanduser(name)
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


class DstackClient:
    def __init__(self, program: str, settings: DstackConfig) -> None:
        self._program = program
        self._project = ["--project", settings.project] if settings.project else []
        self._timeout_seconds = settings.command_timeout

    def apply(self, configuration: Configuration) -> None:
        self._call("apply", "-y", "-d", "-f", "-", input_text=dump_yaml(configuration))

    def fetch_task(self, name: str) -> DstackTask:
        return parse_response(DstackTask, self._call("run", "get", name, "--json"))

    def fetch_fleet(self, name: str) -> DstackFleet:
        return parse_response(DstackFleet, self._call("fleet", "get", name, "--json"))

    def fetch_log_tail(self, name: str, rank: int) -> str:
        return _extract_tail(self._call("logs", name, "--job", str(rank)))

    def stop(self, name: str) -> None:
        self._call("stop", "-y", "--abort", name)

    def delete_fleet(self, name: str) -> None:
        self._call("fleet", "delete", "-y", name)

    def fetch_ssh_config(self, name: str, ranks: Sequence[int]) -> str:
        """Attach to the jobs in `ranks` and return the SSH configuration that dstack writes.

        dstack lists a job only while it is attached, and rewrites the file on each attach.
        """
        with ExitStack() as stack:
            # With --logs, `attach` exits with the task even if this process is killed.
            processes = [
                self._start("attach", name, "--logs", f"--job={rank}", f"-p{port}:{_RUNNER_PORT}")
                for rank, port in zip(ranks, _find_free_ports(len(ranks)), strict=True)
            ]
            for process in processes:
                stack.callback(self._detach, process)
            for process in processes:
                self._wait_until_attached(process)
            try:
                return (Path.home() / _SSH_CONFIG).read_text()
            except OSError as error:
                raise Unknown(f"~/{_SSH_CONFIG} cannot be read: {error.strerror}") from None

    def _wait_until_attached(self, process: "subprocess.Popen[str]") -> None:
        timer, output = threading.Timer(self._timeout_seconds, process.kill), ""
        timer.daemon = True
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith("Attached to run"):
                    return
                output += line
        finally:
            timer.cancel()
        reason = _extract_tail(output) or f"it did not attach within {self._timeout_seconds:g} s"
        next_step = "Check that this machine can reach the instances, or their jump host, over SSH."
        raise Unknown(f"`dstack attach` failed: {reason}", next_step)

    def _detach(self, process: "subprocess.Popen[str]") -> None:
        process.send_signal(signal.SIGINT)
        _wait_for_output(process, "", 15)

    def _call(self, subcommand: str, *arguments: str, input_text: str = "") -> str:
        process = self._start(subcommand, *arguments)
        output = _wait_for_output(process, input_text, self._timeout_seconds)
        if output is None:
            raise Unknown(
                f"`dstack {subcommand}` timed out after {self._timeout_seconds:g} s",
                _CLI_NEXT_STEP,
            )
        if process.returncode:
            is_missing = re.search(r"^(Run|Fleet) .+ (not found|does not exist)$", output, re.M)
            error_type = DstackNotFoundError if is_missing else Unknown
            raise error_type(
                f"`dstack {subcommand}` failed: {_extract_tail(output)}", _CLI_NEXT_STEP
            )
        return output

    def _start(self, subcommand: str, *arguments: str) -> "subprocess.Popen[str]":
        environment = {**os.environ, **_PLAIN_OUTPUT}
        environment.pop("FORCE_COLOR", None)
        try:
            return subprocess.Popen(
                [self._program, subcommand, *self._project, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env=environment,
                start_new_session=True,  # Ctrl-C must not interrupt a submission.
                # Background shell jobs ignore SIGINT, which `attach` needs to clean up.
                preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            )
        except OSError as error:
            raise Unknown(
                f"{self._program} cannot be run: {error.strerror}", _CLI_NEXT_STEP
            ) from None


def _find_free_ports(count: int) -> list[int]:
    """Return `count` unused ports; concurrent `dstack attach` calls could select the same one."""
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def _wait_for_output(
    process: "subprocess.Popen[str]", input_text: str, timeout_seconds: float
) -> str | None:
    """Return the output of `process`, or kill it and return None after `timeout_seconds`."""
    with process:
        try:
            return process.communicate(input_text, timeout_seconds)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            return None


def _extract_tail(output: str) -> str:
    """Return the last three lines of `output`, since redaction can miss a partial line's secret."""
    lines = [" ".join(line.split()) for line in output.splitlines() if line.strip()]
    return " ".join(line[:1000] for line in lines[-3:])
