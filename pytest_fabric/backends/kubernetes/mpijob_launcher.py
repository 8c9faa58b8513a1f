"""Launches a job as an MPIJob, after deleting the probe pods to release their GPUs."""

import time
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from pytest_fabric.backends.jobs import (
    MAX_LOG_BYTES,
    JobSpec,
    LaunchPreflight,
    ProgramSpec,
)
from pytest_fabric.backends.kubernetes import mpijob
from pytest_fabric.backends.kubernetes.api import ApiError
from pytest_fabric.backends.kubernetes.job_manager import (
    JobManager,
    PodStartError,
    explain_deleted_pod,
)
from pytest_fabric.backends.kubernetes.manifests import CONTAINER_NAME, Manifest
from pytest_fabric.backends.kubernetes.parse_workloads import Pod
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.pod_launcher import PodLauncher
from pytest_fabric.backends.kubernetes.rules import describe_stopped_operator
from pytest_fabric.backends.kubernetes.state import KubernetesState
from pytest_fabric.backends.kubernetes.transport import (
    POD_LOST_NEXT_STEP,
    POD_START_NEXT_STEP,
    PodTransport,
)
from pytest_fabric.config.group import Group
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Response


class MpiJobLauncher:
    def __init__(
        self,
        pod_launcher: PodLauncher,
        target: Target,
        state: KubernetesState,
        transport: PodTransport,
        job_manager: JobManager,
    ) -> None:
        self.agents = pod_launcher.agents
        self._target = target
        self._pod_launcher = pod_launcher
        self._state = state
        self._transport = transport
        self._job_manager = job_manager

    def prepare(self, nodes: Sequence[str], programs: Sequence[ProgramSpec]) -> LaunchPreflight:
        """Check the prerequisites in the probe pods, which use the same image as the workers."""
        namespace = get_kubernetes_config(self._target.get_group(nodes[0])).operators.mpi
        if (
            namespace
            and len(nodes) > 1
            and describe_stopped_operator(self._state, "mpi", namespace)
        ):
            error = Unknown("the MPI Operator is not running", "Start it, or use `launcher: pods`.")
            return LaunchPreflight(dict.fromkeys(nodes, error))
        return self._pod_launcher.prepare(nodes, programs)

    def launch_job(self, job: JobSpec) -> Response:
        group = self._target.get_group(job.nodes[0])
        if not mpijob.should_use_mpi_job(job, group):
            return self._pod_launcher.launch_job(job)
        name = self._job_manager.generate_job_name()
        sorted_job = replace(job, nodes=tuple(self._sort_by_rack(group, job.nodes)))
        manifest = mpijob.build_mpi_job(sorted_job, group, self._job_manager.run_id, name)
        try:
            with self._transport.release_nodes(job.nodes):
                try:
                    self._create_mpi_job(job, group, name, manifest)
                    return {**self._wait_for_result(job, group, name), "manifest": manifest}
                finally:
                    self._job_manager.delete(name)
        except (ApiError, PodStartError) as error:
            return {"error": f"the MPIJob did not run: {error}", "next": POD_START_NEXT_STEP}

    def _sort_by_rack(self, group: Group, nodes: Sequence[str]) -> list[str]:
        label = get_kubernetes_config(group).rack_label
        return sorted(
            nodes, key=lambda node: self._state.get_node(node).get_label(label) if label else ""
        )

    def _create_mpi_job(self, job: JobSpec, group: Group, name: str, manifest: Manifest) -> None:
        owner = self._job_manager.create(
            "jobs", mpijob.build_owner_job(job, group, self._job_manager.run_id, name)
        )
        try:
            self._job_manager.create("mpijobs", mpijob.add_owner_reference(manifest, owner))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise PodStartError("the MPI Operator is not installed") from None
            raise

    def _wait_for_result(self, job: JobSpec, group: Group, name: str) -> Response:
        def is_finished(pod: Pod) -> bool:
            return _is_launcher(pod) and pod.has_ended

        job_manager = self._job_manager
        timeout_seconds = get_kubernetes_config(group).start_timeout
        pods = job_manager.wait_until_running(
            name, job.nodes, len(job.nodes) + 1, timeout_seconds, is_finished
        )
        deadline = time.monotonic() + job.timeout_seconds + mpijob.GRACE_SECONDS
        while not any(map(is_finished, pods)) and time.monotonic() < deadline:
            previous_pods, pods = pods, job_manager.list_pods(name)
            if reason := _find_lost_pod(
                previous_pods, pods, is_finished=any(map(is_finished, pods))
            ):
                return {"error": f"the MPIJob lost a pod: {reason}", "next": POD_LOST_NEXT_STEP}
        launcher = next(filter(_is_launcher, pods))
        return mpijob.parse_launcher_log(
            job_manager.api.read_log(launcher.name, CONTAINER_NAME, MAX_LOG_BYTES)
        )


def _is_launcher(pod: Pod) -> bool:
    return pod.get_label(mpijob.ROLE_LABEL) == "launcher"


def _find_lost_pod(previous_pods: list[Pod], current_pods: list[Pod], *, is_finished: bool) -> str:
    """Return why a worker terminated, or "". An eviction must not count as a network fault."""
    if is_finished:  # The operator deletes a finished job's workers, so only evictions count.
        previous_pods = []
        current_pods = [pod for pod in current_pods if pod.has_condition("DisruptionTarget")]
    reasons = (
        f"on {pod.node}, {pod.termination_reason}" for pod in current_pods if pod.termination_reason
    )
    return next(reasons, "") or explain_deleted_pod(previous_pods, current_pods)
