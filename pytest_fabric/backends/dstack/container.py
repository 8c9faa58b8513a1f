"""Runs commands in one job's container through the SSH configuration that dstack generates."""

import threading
from collections.abc import Sequence
from contextlib import closing, suppress

from pytest_fabric.backends.dstack.configurations import get_environment_path, get_heartbeat_path
from pytest_fabric.backends.dstack.parse import DstackJob
from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import Pipe, UnreachableError

_SETUP_MARKER = b"still setting up"


class TaskContainer:
    def __init__(self, task_name: str, job: DstackJob, access: AccessConfig) -> None:
        alias = job.name if job.rank else task_name
        self._task_name = task_name
        self._host = Host(alias, alias)
        self._timeout_seconds = access.connect_timeout
        # Each container needs its own transport: all are localhost:10022, with different keys.
        self._ssh = SshTransport(access)
        self._ssh.preload_config(self._host)

    def open(self, argv: Sequence[str]) -> Pipe:
        script = f'. {get_environment_path(self._task_name)} && exec "$@"'
        return self._ssh.open(self._host, ["bash", "-c", script, "bash", *argv])

    def is_setting_up(self) -> bool:
        """Return whether setup is still running; False if the container is unreachable."""
        return _SETUP_MARKER in self._run_script(
            f"[ -e {get_environment_path(self._task_name)} ] || echo {_SETUP_MARKER.decode()}"
        )

    def send_heartbeats(self, interval_seconds: float, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            self._run_script(f": >{get_heartbeat_path(self._task_name)}")
            stop_event.wait(interval_seconds)

    def close(self) -> None:
        self._ssh.close()

    def _run_script(self, script: str) -> bytes:
        with (
            suppress(UnreachableError),
            closing(self._ssh.open(self._host, ["sh", "-c", script])) as pipe,
        ):
            timer = threading.Timer(self._timeout_seconds, pipe.close)
            timer.daemon = True
            timer.start()
            output = b"".join(iter(pipe.receive, b""))
            timer.cancel()
            return output
        return b""
