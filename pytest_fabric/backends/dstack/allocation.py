"""Submits and stops the run's dstack task, and its fleet if `dstack.apply_fleet` is set."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pytest_fabric.backends import cleanup_warning
from pytest_fabric.backends.dstack import configurations
from pytest_fabric.backends.dstack.client import DstackClient, DstackNotFoundError
from pytest_fabric.backends.dstack.parse import DstackFleet, DstackJob, DstackTask
from pytest_fabric.backends.dstack.task_config import get_dstack_config
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown

POLL_SECONDS = 2
_NEXT_STEPS = {
    "failed_to_start_due_to_no_capacity": (
        "Compare `dstack fleet -v` with dstack.nodes and dstack.resources: the fleet needs "
        "`placement: cluster`, and that many matching instances that are idle or can be rented."
    ),
    "container_exited_with_error": "Check dstack.downloads, dstack.setup and dstack.idle_timeout.",
    "creating_container_error": "Check dstack.image and dstack.volumes.",
    "max_duration_exceeded": "Raise dstack.max_duration.",
}


class TaskAllocation:
    def __init__(self, client: DstackClient, target: Target) -> None:
        self.name = f"{configurations.NAME_PREFIX}-{secrets.token_hex(4)}"
        self.closed = threading.Event()
        self._client = client
        self._target = target
        self._settings = get_dstack_config(target)
        self._submit_lock = threading.Lock()
        self._submitted = False

    def submit(self) -> None:
        with self._submit_lock:
            if self.closed.is_set():
                raise Unknown("the run ended")
            self._submitted = True  # A failed call may still have reached the server.
            if self._settings.apply_fleet:
                self._client.apply(configurations.build_fleet(self._target, self.name))
            self._client.apply(configurations.build_run_task(self._target, self.name))

    def fetch_task(self) -> DstackTask:
        return self._client.fetch_task(self.name)

    def fetch_fleet(self) -> DstackFleet:
        return self._client.fetch_fleet(configurations.get_fleet_name(self._target, self.name))

    def fetch_ssh_config(self, jobs: list[DstackJob]) -> str:
        return self._client.fetch_ssh_config(self.name, [job.rank for job in jobs])

    def explain_termination(self, task: DstackTask) -> Unknown:
        job, default_next_step = (
            task.first_terminated_job,
            f"Read `dstack logs --diagnose {self.name}`.",
        )
        if job is None:
            return Unknown(f"the dstack task is {task.status}", default_next_step)
        submission = job.latest
        details = [submission.termination_reason_message]
        if submission.exit_status:
            details.append(
                f"{self._target.nodes[job.rank]} exited with status {submission.exit_status}"
            )
            with suppress(Unknown):
                details.append(self._client.fetch_log_tail(self.name, job.rank))
        reason = str(submission.termination_reason)
        message = ": ".join(
            filter(None, ["the dstack task terminated", reason.replace("_", " "), *details])
        )
        return Unknown(message, _NEXT_STEPS.get(reason, default_next_step))

    def close(self) -> None:
        self.closed.set()
        with self._submit_lock:
            submitted, self._submitted = self._submitted, False
        if submitted:
            self._retry_cleanup(self._stop_task, f"stop {self.name}")
            if self._settings.apply_fleet:
                self._retry_cleanup(self._delete_fleet, f"fleet delete {self.name}")

    def _stop_task(self) -> None:
        self._client.stop(self.name)
        # The instances stay allocated until the task has ended.
        if not self.fetch_task().has_ended:
            raise Unknown("the task is still stopping")

    def _delete_fleet(self) -> None:
        self._client.delete_fleet(self.name)

    def _retry_cleanup(self, step: Callable[[], None], manual_command: str) -> None:
        deadline = time.monotonic() + self._settings.command_timeout
        while True:
            try:
                with suppress(DstackNotFoundError):
                    step()
                return
            except Unknown as error:
                if time.monotonic() > deadline:
                    project = self._settings.project
                    command = f"dstack {manual_command}" + (
                        f" --project {project}" if project else ""
                    )
                    consequence = "This may still cost money"
                    cleanup_warning.warn_cleanup_failed(
                        self._target, error.reason, consequence, command
                    )
                    return
            time.sleep(POLL_SECONDS)
