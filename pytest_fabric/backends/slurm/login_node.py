"""Runs Slurm commands on the login node, through an agent that kills them on disconnect."""

import threading
from contextlib import closing
from dataclasses import dataclass, field

from pytest_fabric.backends.local.transport import LocalPipe, LocalTransport
from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.config import CHECK_LOGIN
from pytest_fabric.backends.slurm.parse_nodes import SlurmNode, match_hosts, parse_nodes
from pytest_fabric.config.nodes import parse_host_expressions
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.internal_errors import report_internal_error
from pytest_fabric.core.raw_data import CommandResult, parse_command_result
from pytest_fabric.core.requests import Response
from pytest_fabric.core.threads import start_thread
from pytest_fabric.rpc.pool import AgentPool, generate_process_tag
from pytest_fabric.rpc.transport import Pipe, Transport

SHOW_NODES = "scontrol --all show node"
_MAX_OUTPUT_BYTES = 64 << 20


@dataclass
class BackgroundCommand:
    process_tag: str
    finished: threading.Event = field(default_factory=threading.Event)
    response: Response = field(default_factory=dict)


class LoginNode:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.settings = srun.resolve_settings(target)
        self._closed = False
        access = target.settings.access
        self._host = Host("localhost", "localhost")
        self._transport: Transport = LocalTransport(None)
        if self.settings.login:
            from pytest_fabric.backends.ssh.transport import SshTransport  # Slow to import.

            (self._host,) = parse_host_expressions([self.settings.login])
            self._transport = SshTransport(access)
        if not (self.settings.login and "python" in access.model_fields_set):
            # Stage files only if they may include Python.
            access = access.model_copy(update={"stage": ()})
        self._agents = AgentPool(self._transport, [self._host], access)

    def run(
        self,
        script: str,
        timeout_seconds: float | None = None,
        max_output_bytes: int = _MAX_OUTPUT_BYTES,
    ) -> Response:
        return self._run(script, timeout_seconds, max_output_bytes, generate_process_tag())

    def _run(
        self, script: str, timeout_seconds: float | None, max_output_bytes: int, process_tag: str
    ) -> Response:
        if self._closed:
            return {"error": "the run ended"}
        timeout_seconds = timeout_seconds or self.target.settings.access.probe_timeout
        script = srun.wrap_login_script(self.settings, script)
        response = self._agents.run_script(
            self._host.name, script, timeout_seconds, max_output_bytes, process_tag=process_tag
        )
        if "error" in response:
            return {**response, "error": f"the login node {self._host.name}: {response['error']}"}
        return response

    def run_to_completion(self, script: str, timeout_seconds: float | None = None) -> CommandResult:
        """Run `script`. Raise Unknown if it has no exit status."""
        response = self.run(script, timeout_seconds)
        if "error" in response:
            raise Unknown(response["error"], response.get("next", ""))
        return parse_command_result(response, script.split()[0])

    def check_output(self, script: str) -> str:
        result = self.run_to_completion(script)
        if result.status != 0:
            raise Unknown(result.complaint, CHECK_LOGIN)
        return result.stdout

    def run_with_reconnect(self, script: str) -> bool:
        """Run `script`, over a new connection if necessary, and return whether it succeeded."""
        response = self.run(script)
        if "error" in response:
            with closing(LoginNode(self.target)) as new_login:
                response = new_login.run(script)
        return response.get("status") == 0

    def query_nodes(self) -> dict[str, SlurmNode]:
        """Return the current node records, keyed by the target's node names."""
        return match_hosts(parse_nodes(self.check_output(SHOW_NODES)), self.target.hosts)

    def start_background(self, script: str, timeout_seconds: float) -> BackgroundCommand:
        """Start `script`, which runs until `stop_background` or the end of the run."""
        command = BackgroundCommand(generate_process_tag())

        def run() -> None:
            command.response = self._run(
                script, timeout_seconds, _MAX_OUTPUT_BYTES, command.process_tag
            )
            command.finished.set()

        def record_error(error: Exception) -> None:
            command.response = report_internal_error(error)
            command.finished.set()

        start_thread(run, record_error)
        return command

    def stop_background(self, command: BackgroundCommand) -> None:
        if not self._closed:
            self._agents.terminate_processes(self._host.name, command.process_tag)

    def open_pipe(self, script: str) -> Pipe:
        """Return a pipe to `script`, with stderr merged into stdout. Raise UnreachableError."""
        argv = ["bash", "-c", f"exec 2>&1\n{srun.wrap_login_script(self.settings, script)}"]
        return self._transport.open(self._host, argv) if self.settings.login else LocalPipe(argv)

    def close(self) -> None:
        self._closed = True
        self._agents.close()
