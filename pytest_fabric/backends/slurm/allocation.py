"""Manages the Slurm jobs of a run: the main allocation, and the single-GPU jobs before it.

One step cannot use all GPUs of nodes whose Gres differ, so each distinct Gres has its own job.
"""

import threading
from collections.abc import Collection, Sequence

from pytest_fabric.backends import cleanup_warning
from pytest_fabric.backends.protocol import StatusCallback
from pytest_fabric.backends.slurm import srun
from pytest_fabric.backends.slurm.error_mapping import parse_launch_failures
from pytest_fabric.backends.slurm.job import QueueTimeoutError, SlurmJob, SlurmNodes
from pytest_fabric.backends.slurm.login_node import LoginNode
from pytest_fabric.backends.slurm.parse_nodes import SlurmNode
from pytest_fabric.backends.slurm.rules import (
    GRES_CHECK,
    STATE_CHECK,
    check_schedulable,
    has_too_few_gpus,
)
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Response
from pytest_fabric.rpc.transport import UnreachableError


class SlurmAllocation:
    def __init__(self, login: LoginNode, report_status: StatusCallback) -> None:
        self._login = login
        self._report_status = report_status
        self._unavailable: dict[str, UnreachableError] = {}
        self._jobs: list[SlurmJob] = []
        self._job_by_node: dict[str, SlurmJob] | None = None
        self._failure: Unknown | None = None
        self._plan_lock = threading.Lock()

    def get_job(self, node: str) -> SlurmJob:
        """Return the running job of `node`, submitting it on first use. Raise UnreachableError."""
        try:
            if job := self._get_jobs().get(node):
                job.wait_until_running()
                if node in job.nodes:
                    return job
        except Unknown as error:
            if node not in self._unavailable:
                raise UnreachableError(error.reason, error.next_step, is_node_fault=False) from None
        raise self._unavailable[node]

    def run_single_gpu_job(self, gres: str) -> Response:
        """Request one device of type `gres` on each available node, and list the visible GPUs."""
        if self._failure:  # Do not wait for queue_timeout a second time.
            raise self._failure
        available_nodes = self._select_available(self._login.target.nodes)
        nodes = {
            name: node
            for name, node in available_nodes.items()
            if gres.lower() in node.gres.count_by_label
        }
        job = self._create_job(nodes, [f"--gres={gres}:1"], [])
        try:
            job.wait_until_running()
            return self._list_gpus(job, job.get_slurm_names())
        except QueueTimeoutError as error:
            self._failure = error
            raise
        finally:
            job.cancel()

    def _list_gpus(self, job: SlurmJob, names: list[str]) -> Response:
        if not names:
            return {"stdout": ""}
        timeout_seconds = self._login.target.settings.access.probe_timeout
        command = srun.render_per_node_step(
            job.id, names, job.gres_options, srun.render_gpu_listing(timeout_seconds)
        )
        response = self._login.run(command, 2 * timeout_seconds)
        failed_nodes = parse_launch_failures(response.get("stderr", ""))
        remaining_names = [name for name in names if name not in failed_nodes]
        return response if remaining_names == names else self._list_gpus(job, remaining_names)

    def close(self) -> None:
        for job in list(self._jobs):
            job.cancel()
            if job.may_remain:
                reason, consequence = (
                    "scancel failed",
                    "It may hold its nodes",
                )
                cleanup_warning.warn_cleanup_failed(
                    self._login.target, reason, consequence, job.cancel_command
                )

    def _get_jobs(self) -> dict[str, SlurmJob]:
        with self._plan_lock:
            if self._failure:
                raise self._failure
            if self._job_by_node is None:
                try:
                    self._job_by_node = self._plan_jobs(
                        self._select_available(self._login.target.nodes)
                    )
                except Unknown as error:
                    self._failure = error
                    raise
            return self._job_by_node

    def _plan_jobs(self, available_nodes: SlurmNodes) -> dict[str, SlurmJob]:
        nodes_by_gres: dict[tuple[str, ...], dict[str, SlurmNode]] = {}
        for name, node in available_nodes.items():
            nodes_by_gres.setdefault(srun.build_gres_options(node.gres), {})[name] = node
        jobs = [
            self._create_job(nodes, gres_options, srun.EXCLUSIVE_OPTIONS)
            for gres_options, nodes in nodes_by_gres.items()
        ]
        return {name: job for job in jobs for name in job.nodes}

    def _create_job(
        self, nodes: SlurmNodes, gres_options: Sequence[str], extra_options: Sequence[str]
    ) -> SlurmJob:
        self._jobs.append(
            SlurmJob(
                self._login,
                self._report_status,
                self._select_available,
                nodes,
                gres_options,
                extra_options,
            )
        )
        return self._jobs[-1]

    def _select_available(self, names: Collection[str]) -> SlurmNodes:
        """Return the schedulable nodes of `names`. An excluded node stays excluded for the run."""
        slurm_nodes = self._login.query_nodes()
        for name in names:
            if name not in self._unavailable and (
                error := self._check_availability(name, slurm_nodes)
            ):
                self._unavailable[name] = error
        return {name: slurm_nodes[name] for name in names if name not in self._unavailable}

    def _check_availability(self, name: str, slurm_nodes: SlurmNodes) -> UnreachableError | None:
        try:
            if unavailability := check_schedulable(slurm_nodes.get(name), self._login.settings):
                return _create_unavailable_error(
                    f"{unavailability.problem} ({unavailability.actual})",
                    unavailability.next_step,
                    STATE_CHECK,
                )
        except Unknown as error:
            return _create_unavailable_error(error.reason, error.next_step, STATE_CHECK)
        if has_too_few_gpus(slurm_nodes[name], self._login.target.get_group(name)):
            reason = "Gres lists fewer GPUs than expected, so a job may not see them all"
            return _create_unavailable_error(
                reason, "Correct Gres in slurm.conf, or use access.via: ssh.", GRES_CHECK
            )
        return None


def _create_unavailable_error(reason: str, next_step: str, cause: str) -> UnreachableError:
    return UnreachableError(reason, next_step, is_node_fault=False, cause=cause)
