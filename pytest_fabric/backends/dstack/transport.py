"""Opens pipes to the containers of one dstack task, which is submitted on first use."""

import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_fabric.backends.dstack.allocation import POLL_SECONDS, TaskAllocation
from pytest_fabric.backends.dstack.container import TaskContainer
from pytest_fabric.backends.dstack.parse import DstackInstance, DstackJob, DstackTask
from pytest_fabric.backends.dstack.task_config import get_dstack_config
from pytest_fabric.backends.protocol import StatusCallback
from pytest_fabric.backends.ssh.single_flight import SingleFlightCache
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.internal_errors import report_internal_error
from pytest_fabric.core.threads import start_thread
from pytest_fabric.rpc.transport import Pipe, UnreachableError

_MAX_CONCURRENT_ATTACHES = (
    # `dstack attach` uses much memory, and sshd's default MaxStartups allows 10 concurrent logins.
    8
)
_HEARTBEATS_PER_TIMEOUT = 6


class TaskTransport:
    def __init__(
        self, allocation: TaskAllocation, target: Target, report_status: StatusCallback
    ) -> None:
        self._allocation = allocation
        self._target = target
        self._settings = get_dstack_config(target)
        self._report_status = report_status
        self._started_task: SingleFlightCache[DstackTask] = SingleFlightCache()
        self._recent_task: SingleFlightCache[DstackTask] = SingleFlightCache()
        self._containers: dict[str, TaskContainer] = {}
        self._heartbeat_error: Exception | None = None

    def get_instances(self) -> dict[str, DstackInstance]:
        """Start the task if needed and return its instances by node; raise Unknown on failure."""
        jobs = self._started_task.get(None, self._start).jobs
        return {
            self._get_node_name(job): job.latest.instance for job in jobs if job.latest.instance
        }

    def open(self, host: Host, argv: Sequence[str]) -> Pipe:
        try:
            self.get_instances()
        except Unknown as error:
            raise UnreachableError(error.reason, error.next_step, is_node_fault=False) from None
        try:
            return self._containers[host.name].open(argv)
        except UnreachableError as failure:
            raise self._explain_failure(host.name, failure) from None

    def find_termination_error(self) -> Unknown | None:
        """Return the reason for the task's termination, or None if dstack reports none."""
        return (
            self._allocation.explain_termination(task)
            if (task := self._find_terminating_task())
            else None
        )

    def close(self) -> None:
        for container in list(self._containers.values()):
            container.close()

    def _get_node_name(self, job: DstackJob) -> str:
        return self._target.nodes[job.rank]

    def _start(self) -> DstackTask:
        deadline = time.monotonic() + self._settings.start_timeout
        self._report_status(f"dstack: submitting {self._allocation.name}")
        self._allocation.submit()
        task = self._wait_until_ready(self._describe_pending_jobs, deadline)
        jobs = sorted(task.jobs, key=lambda job: job.rank)
        try:
            for start_index in range(0, len(jobs), _MAX_CONCURRENT_ATTACHES):
                self._attach(jobs[start_index : start_index + _MAX_CONCURRENT_ATTACHES])
        except Unknown:
            # Prefer the error of a setup command that has already failed.
            self._require_live_task()
            raise
        self._wait_until_ready(self._describe_pending_setup, deadline)
        return self._require_live_task()  # A terminated container also reports no pending setup.

    def _require_live_task(self) -> DstackTask:
        task = self._allocation.fetch_task()
        if task.is_ending:
            raise self._allocation.explain_termination(task)
        return task

    def _wait_until_ready(
        self, describe_pending: Callable[[DstackTask], str], deadline: float
    ) -> DstackTask:
        while status := describe_pending(task := self._require_live_task()):
            self._report_status(f"dstack: {status}")
            if time.monotonic() > deadline:
                reason = f"the dstack task did not start in {self._settings.start_timeout:g} s"
                raise Unknown(
                    f"{reason}: {status}", "Read `dstack event`, or raise dstack.start_timeout."
                )
            if self._allocation.closed.wait(POLL_SECONDS):
                raise Unknown("the run ended")
        return task

    def _describe_pending_jobs(self, task: DstackTask) -> str:
        statuses = {self._get_node_name(job): job.latest.status for job in task.jobs}
        nodes: dict[str, list[str]] = {}
        for node in (node for node in self._target.nodes if statuses.get(node) != "running"):
            nodes.setdefault(statuses.get(node, task.status), []).append(node)
        return ", ".join(f"{fold(names)} {status}" for status, names in nodes.items())

    def _describe_pending_setup(self, task: DstackTask) -> str:
        with ThreadPoolExecutor(_MAX_CONCURRENT_ATTACHES) as pool:
            busy = list(pool.map(TaskContainer.is_setting_up, self._containers.values()))
        nodes = [node for node, is_busy in zip(self._containers, busy, strict=True) if is_busy]
        return f"{fold(nodes)} setting up" if nodes else ""

    def _attach(self, jobs: list[DstackJob]) -> None:
        self._report_status(f"dstack: attaching to {fold(map(self._get_node_name, jobs))}")
        text = self._allocation.fetch_ssh_config(jobs)
        with tempfile.NamedTemporaryFile(prefix="pytest-fabric-") as file:
            (config := Path(file.name)).write_text(text)
            access = self._target.settings.access.model_copy(update={"ssh_config": config})
            for job in jobs:
                self._containers[self._get_node_name(job)] = TaskContainer(
                    self._allocation.name, job, access
                )
        if jobs[0].rank == 0:
            first_container = self._containers[self._get_node_name(jobs[0])]
            heartbeat_arguments = (
                self._settings.idle_timeout / _HEARTBEATS_PER_TIMEOUT,
                self._allocation.closed,
            )
            start_thread(
                lambda: first_container.send_heartbeats(*heartbeat_arguments),
                self._record_heartbeat_error,
            )

    def _record_heartbeat_error(self, error: Exception) -> None:
        report_internal_error(error)
        self._heartbeat_error = error

    def _find_terminating_task(self) -> DstackTask | None:
        if self._heartbeat_error:  # The task terminates itself without heartbeats.
            raise self._heartbeat_error
        try:
            task = self._recent_task.get(
                time.monotonic() // POLL_SECONDS, self._allocation.fetch_task
            )
        except Unknown:
            return None
        return task if task.is_ending else None

    def _explain_failure(self, node: str, failure: UnreachableError) -> UnreachableError:
        """Attribute `failure` to `node` only if dstack reports its instance as unreachable."""
        if (task := self._find_terminating_task()) is None:
            return UnreachableError(failure.reason, failure.next_step, is_node_fault=False)
        error, job = self._allocation.explain_termination(task), task.first_terminated_job
        lost_node = (
            job
            and job.latest.termination_reason == "instance_unreachable"
            and self._get_node_name(job)
        )
        return UnreachableError(error.reason, error.next_step, is_node_fault=lost_node == node)
