"""A Slurm job held by salloc, which releases it whenever the login node's agent exits."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from pytest_fabric.backends.protocol import StatusCallback
from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.error_mapping import choose_next_step, summarize_stderr
from pytest_fabric.backends.slurm.login_node import BackgroundCommand, LoginNode
from pytest_fabric.backends.slurm.parse_nodes import SlurmNode
from pytest_fabric.backends.slurm.rules import check_schedulable
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Response

SlurmNodes = Mapping[str, SlurmNode]  # Keyed by the target's node names.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.1, 10  # Each poll is an RPC to slurmctld.
_CANCEL_POLL_COUNT = 20


class QueueTimeoutError(Unknown):
    """The job was still pending after `slurm.queue_timeout`."""


class SlurmJob:
    """One allocation. `select_available` filters nodes; `gres_options` also apply to its steps."""

    def __init__(
        self,
        login: LoginNode,
        report_status: StatusCallback,
        select_available: Callable[[Collection[str]], SlurmNodes],
        nodes: SlurmNodes,
        gres_options: Sequence[str],
        extra_options: Sequence[str],
    ) -> None:
        self.id = ""
        self.nodes = nodes
        self.gres_options = gres_options
        self._extra_options = extra_options
        self._login = login
        self._report_status = report_status
        self._select_available = select_available
        self._name = ""
        self._start_error: Unknown | None = None
        self._start_lock = threading.Lock()
        self._salloc: BackgroundCommand | None = None
        self._is_cancelled = False

    def wait_until_running(self) -> None:
        """Submit the job on the first call. Raise Unknown if it does not start, or has ended."""
        with self._start_lock:
            try:
                if not self._name:
                    self._submit_and_wait()
            except Unknown as error:
                self.cancel()
                self._start_error = error
        if self._start_error:
            raise self._start_error
        if self._salloc and self._salloc.finished.is_set():
            raise _explain_salloc_exit(self._salloc.response)

    def _submit_and_wait(self) -> None:
        timeout = self._login.settings.queue_timeout
        deadline, poll_seconds = time.monotonic() + timeout, _MIN_POLL_SECONDS
        salloc = self._submit()
        while salloc and not salloc.finished.wait(poll_seconds):
            queue_line = self._login.check_output(self._render_squeue("%i|%T|%r")).strip()
            self.id, state, reason = (
                queue_line.split("|", 2) if queue_line else ("", "", "not queued")
            )
            is_waiting = queue_line and state != "RUNNING"
            self._report_status(
                f"Slurm job {self.id} is {state.lower()}: {reason}" if is_waiting else ""
            )
            if state == "RUNNING":
                return
            if state == "PENDING" and poll_seconds > 1 and self._drop_unavailable_nodes():
                salloc = self._submit()
            elif time.monotonic() > deadline:
                raise QueueTimeoutError(
                    f"Slurm did not start the job within {timeout:g} s: {reason}",
                    choose_next_step(reason, "Run again later, or raise slurm.queue_timeout."),
                )
            poll_seconds = max(
                _MIN_POLL_SECONDS,
                min(1.5 * poll_seconds, _MAX_POLL_SECONDS, deadline - time.monotonic()),
            )

    def _drop_unavailable_nodes(self) -> bool:
        """Cancel the pending job if a node became unavailable, and return whether it did."""
        slurm_nodes, settings = self._login.query_nodes(), self._login.settings
        if not any(check_schedulable(slurm_nodes.get(name), settings) for name in self.nodes):
            return False
        self.cancel()  # Cancel first: if the job has just started, its own nodes appear busy.
        self.nodes = self._select_available(self.nodes)
        return True

    def _submit(self) -> BackgroundCommand | None:
        settings = self._login.settings
        self._name, self._salloc = f"pytest-fabric-{secrets.token_hex(4)}", None
        self._is_cancelled = False
        if self.nodes:
            command = srun.render_salloc(
                settings,
                self._name,
                self.get_slurm_names(),
                [*self._extra_options, *self.gres_options],
            )
            self._salloc = self._login.start_background(
                command, settings.queue_timeout + 2 * settings.time_limit
            )
        return self._salloc

    def get_slurm_names(self, nodes: Sequence[str] | None = None) -> list[str]:
        """Return Slurm's names for `nodes`, by default for all nodes of the job."""
        return [self.nodes[node].name for node in nodes or self.nodes]

    def cancel(self) -> None:
        """Cancel the job, and wait briefly for it to leave the queue and release its nodes."""
        if self._salloc is None or self._is_cancelled:
            return
        self._login.stop_background(self._salloc)
        self._is_cancelled = self._login.run_with_reconnect(
            f"{self.cancel_command} && for attempt in $(seq {_CANCEL_POLL_COUNT}); do "
            f'[ -n "$({self._render_squeue("%i")})" ] || break; sleep 0.3; done'
        )

    @property
    def may_remain(self) -> bool:
        return self._salloc is not None and not self._is_cancelled

    @property
    def cancel_command(self) -> str:
        return f"scancel --name={self._name}"

    def check_running(self) -> Unknown | None:
        """Return an error if squeue reports a state other than RUNNING."""
        state = (
            self._login.run(f"{self._render_squeue('%T|%r')} --states=all")
            .get("stdout", "")
            .strip()
        )
        if not state or state.startswith("RUNNING|"):
            return None
        message = state.removesuffix("|None").replace("|", ", ")
        return Unknown(
            f"Slurm ended or suspended the job: {message}", choose_next_step(message, "Run again.")
        )

    def _render_squeue(self, fields: str) -> str:
        return f"squeue --all --noheader --name={self._name} --format='{fields}'"


def _explain_salloc_exit(response: Response) -> Unknown:
    if "error" in response:
        return Unknown(response["error"], response.get("next", ""))
    message = summarize_stderr(response.get("stderr", ""))
    return Unknown(
        f"Slurm rejected or ended the job: {message}", choose_next_step(message, "Run again.")
    )
