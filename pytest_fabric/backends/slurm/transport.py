"""Opens pipes to the nodes through one step of the run's job."""

import re
import threading
from collections.abc import Sequence

from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.allocation import SlurmAllocation
from pytest_fabric.backends.slurm.config import SlurmContainerConfig
from pytest_fabric.backends.slurm.error_mapping import (
    choose_next_step,
    parse_launch_failures,
    summarize_stderr,
)
from pytest_fabric.backends.slurm.job import SlurmJob
from pytest_fabric.backends.slurm.login_node import LoginNode
from pytest_fabric.backends.slurm.relay_step import RelayStep, render_task_script
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import Pipe, UnreachableError


class StepTransport:
    """Runs programs on the hosts, or in the base image of `container`."""

    def __init__(
        self, login: LoginNode, allocation: SlurmAllocation, container: SlurmContainerConfig | None
    ) -> None:
        self._login = login
        self._allocation = allocation
        self._container = container
        self._steps: dict[SlurmJob, RelayStep] = {}
        self._launch_failures: dict[str, str] = {}  # slurmd's error, keyed by Slurm's node name.
        self._start_lock = threading.Lock()

    def open(self, host: Host, argv: Sequence[str]) -> Pipe:
        job = self._allocation.get_job(host.name)
        timeout_seconds = self._login.target.settings.access.probe_timeout
        timeout_seconds += self._container.timeout if self._container else 0
        name, failed_step = job.nodes[host.name].name, None
        while step := self._get_step(job, name, failed_step):
            relay_error = step.wait_for_relay(name, timeout_seconds)
            if relay_error is None:
                return step.open(name, argv)
            if not parse_launch_failures(step.srun_output):
                raise self._explain_step_failure(relay_error)
            failed_step = step
        reason = f"slurmd did not start the job step: {self._launch_failures[name]}"
        raise UnreachableError(reason, "Check that the node is up, and read slurmd's log.")

    def _explain_step_failure(self, relay_error: str) -> UnreachableError:
        key = "slurm.container.python" if self._container else "access.python"
        message = summarize_stderr(relay_error)
        if re.search("python|not found|No such file|Unknown option", message, re.I):
            default_next_step = f"Nodes need Python 3.6 or later; name it in {key}."
        else:
            default_next_step = (
                "Read slurmd's log. Look for a prolog or a mount that fails or hangs."
            )
        next_step = choose_next_step(message, default_next_step)
        return UnreachableError(
            f"the job step did not start on the node: {message}", next_step, is_node_fault=False
        )

    def _get_step(
        self, job: SlurmJob, name: str, failed_step: RelayStep | None
    ) -> RelayStep | None:
        """Return the step of `job`. Restart an aborted one without the nodes that failed."""
        with self._start_lock:
            if failed_step and failed_step is self._steps.get(job):
                self._launch_failures.update(parse_launch_failures(failed_step.srun_output))
                self._steps.pop(job).close()
            if name in self._launch_failures:
                return None
            if job not in self._steps:
                self._steps[job] = self._start_step(job)
            return self._steps[job]

    def _start_step(self, job: SlurmJob) -> RelayStep:
        target, container = self._login.target, self._container
        names = [name for name in job.get_slurm_names() if name not in self._launch_failures]
        options = (
            srun.build_rootless_container_options(target, container, container.image)
            if container
            else []
        )
        script = render_task_script((container or target.settings.access).python)
        command = srun.render_per_node_step(job.id, names, [*job.gres_options, *options], script)
        try:
            return RelayStep(self._login.open_pipe(f"exec {command}"), names)
        except UnreachableError as error:
            reason = f"the login node: {error.reason}"
            raise UnreachableError(reason, error.next_step, is_node_fault=False) from None

    def close(self) -> None:
        for step in list(self._steps.values()):
            step.close()
