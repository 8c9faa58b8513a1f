"""Creates, monitors and deletes the Jobs and pods of one run."""

import itertools
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from pytest_fabric.backends.kubernetes.api import ApiError, KubernetesClient, RawObject
from pytest_fabric.backends.kubernetes.manifests import JOB_LABEL, RUN_LABEL
from pytest_fabric.backends.kubernetes.parse_workloads import KubeEvent, Pod
from pytest_fabric.backends.protocol import StatusCallback
from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.raw_data import RawData

POLL_SECONDS = 0.3
_DELETE_TIMEOUT_SECONDS = 60
_ADMISSION_TIMEOUT_SECONDS = (
    30  # For a rejection by a policy or quota, or a conflict with another run.
)
_KUBELET_TIMEOUT_SECONDS = (
    # For a kubelet to acknowledge a pod. A node stays Ready for some time after its kubelet dies.
    120
)


class PodStartError(Exception):
    """A pod did not start. The message includes the reason that Kubernetes reported."""


class _CoalescedList:
    """Serves all threads that are waiting for an up-to-date list with one API request."""

    def __init__(self, fetch: Callable[[], list[RawObject]], min_interval_seconds: float) -> None:
        self._fetch = fetch
        self._min_interval_seconds = min_interval_seconds
        self._lock = threading.Lock()
        self._fetched_at = 0.0
        self._items: list[RawData] = []
        self._error: ApiError | None = None

    def fetch_latest(self) -> list[RawData]:
        requested_at = time.monotonic()
        with self._lock:
            if self._fetched_at < requested_at:
                time.sleep(max(0, self._fetched_at + self._min_interval_seconds - time.monotonic()))
                self._fetched_at = time.monotonic()
                try:
                    self._items, self._error = list(map(RawData, self._fetch())), None
                except ApiError as error:
                    self._error = error
            if self._error:
                raise self._error
            return self._items


class JobManager:
    def __init__(self, api: KubernetesClient, report_status: StatusCallback) -> None:
        self.api = api
        self.run_id = secrets.token_hex(4)
        self._report_status = report_status
        self._job_numbers = itertools.count(1)
        self._has_created_objects = False
        self._closed = False
        self._stuck_pod_names: set[str] = set()  # Pods that outlived the deletion timeout.
        run_selector, warning_selector = f"{RUN_LABEL}={self.run_id}", "type=Warning"
        self._pods = _CoalescedList(
            lambda: self._list("pods", labelSelector=run_selector), POLL_SECONDS
        )
        other_runs_selector = f"{RUN_LABEL},{RUN_LABEL}!={self.run_id}"
        self._other_run_pods = _CoalescedList(
            lambda: self._list("pods", labelSelector=other_runs_selector), 2
        )
        self._events = _CoalescedList(
            lambda: self._list("events", fieldSelector=warning_selector), 1
        )

    def generate_job_name(self) -> str:
        return f"fabric-{self.run_id}-{next(self._job_numbers)}"

    def create(self, resource: str, manifest: RawObject) -> RawObject:
        self._has_created_objects = True
        created = {} if self._closed else self.api.create(resource, manifest)
        if self._closed:  # `close` may have been called during the request.
            self.api.delete("jobs", f"{RUN_LABEL}={self.run_id}")
            raise ApiError("the run ended")
        return created

    def list_pods(self, *jobs: str) -> list[Pod]:
        """Fetch the pods of `jobs`, or of the whole run if none is given."""
        return [
            pod
            for pod in map(Pod, self._pods.fetch_latest())
            if not jobs or pod.get_label(JOB_LABEL) in jobs
        ]

    def wait_until_running(
        self,
        job: str,
        nodes: Sequence[str],
        pod_count: int,
        timeout_seconds: float,
        is_finished: Callable[[Pod], bool] = lambda _: False,
    ) -> list[Pod]:
        """Wait until `job` has `pod_count` running pods, or one for which `is_finished` is true."""
        started_at = kubelet_responded_at = time.monotonic()
        pods: list[Pod] = []
        while not self._closed:
            previous_pods, pods = pods, self.list_pods(job)
            if any(map(is_finished, pods)):
                return pods
            if reason := explain_deleted_pod(previous_pods, pods):
                raise PodStartError(f"a pod did not start: {reason}")
            pending_pods = [pod for pod in pods if pod.phase != "Running" or pod.failure_reason]
            if len(pods) >= pod_count and not pending_pods:
                return pods
            elapsed_seconds = time.monotonic() - started_at
            if not any(pod.awaits_kubelet for pod in pending_pods):
                kubelet_responded_at = time.monotonic()
            is_kubelet_stalled = time.monotonic() - kubelet_responded_at > _KUBELET_TIMEOUT_SECONDS
            failed_pods = [
                pod
                for pod in pending_pods
                if pod.has_fatal_error or (is_kubelet_stalled and pod.awaits_kubelet)
            ]
            if failed_pods or elapsed_seconds > timeout_seconds:
                timeout_text = "" if failed_pods else f" within {timeout_seconds:g} s"
                reason = self._explain_pending(job, failed_pods or pending_pods)
                raise PodStartError(f"a pod did not start{timeout_text}: {reason}")
            if elapsed_seconds > _ADMISSION_TIMEOUT_SECONDS:
                self._require_schedulable(job, nodes, pods)
            if elapsed_seconds > 2:
                self._report_status(
                    f"a pod has not started: {self._explain_pending(job, pending_pods)}"
                )
        raise PodStartError("the run ended")

    def delete(self, *jobs: str) -> list[Pod]:
        """Delete `jobs`, or all Jobs of the run; return the pods that remain after the timeout."""
        selector = f"{RUN_LABEL}={self.run_id}" + (
            f",{JOB_LABEL} in ({','.join(jobs)})" if jobs else ""
        )
        self.api.delete("jobs", selector)  # Jobs own all other objects, including MPIJobs.
        deadline = time.monotonic() + _DELETE_TIMEOUT_SECONDS
        while True:
            pods_by_name = {pod.name: pod for pod in self.list_pods(*jobs)}
            if pods_by_name.keys() <= self._stuck_pod_names or time.monotonic() > deadline:
                self._stuck_pod_names.update(pods_by_name)
                return list(pods_by_name.values())

    def close(self) -> list[Pod]:
        """Delete all Jobs of the run, reject further `create` calls, and return remaining pods."""
        self._closed = True
        self.api.reset_backoff()
        return self.delete() if self._has_created_objects else []

    def _require_schedulable(self, job: str, nodes: Sequence[str], pods: list[Pod]) -> None:
        """Raise PodStartError if admission rejected the pod or another run occupies its node.

        Two runs that each have some of the nodes would otherwise deadlock.
        """
        if not pods and (warning := self._find_last_warning(job)):
            raise PodStartError(f"pod creation was rejected: {_mask_job_name(warning, job)}")
        if not all(pod.node for pod in pods):
            for other_pod in map(Pod, self._other_run_pods.fetch_latest()):
                if other_pod.node in nodes and not other_pod.termination_reason:
                    label = f"{RUN_LABEL}={other_pod.get_label(RUN_LABEL)}"
                    raise PodStartError(
                        f"another run is using the node; its pod has the label {label}"
                    )

    def _list(self, resource: str, **selectors: Any) -> list[RawObject]:
        return self.api.list(resource, self.api.namespace, **selectors)

    def _explain_pending(self, job: str, pending_pods: list[Pod]) -> str:
        reason = next((pod.failure_reason for pod in pending_pods if pod.failure_reason), "")
        if not reason and (nodes := [pod.node for pod in pending_pods if pod.awaits_kubelet]):
            return f"the kubelet of {fold(nodes)} has not acknowledged the pod"
        fallback = "it is still Pending" if pending_pods else "no controller has created it"
        return _mask_job_name(reason or self._find_last_warning(job), job) or fallback

    def _find_last_warning(self, job: str) -> str:
        events = map(KubeEvent, self._events.fetch_latest())
        job_events = (event for event in events if f"{event.object_name}-".startswith(f"{job}-"))
        return str(max(job_events, key=lambda event: event.time, default=""))


def explain_deleted_pod(previous_pods: list[Pod], current_pods: list[Pod]) -> str:
    """Return why a pod in `previous_pods` was deleted, or "". Its Job does not replace it."""
    names = {pod.name for pod in current_pods}
    deleted_pods = (pod for pod in previous_pods if pod.name not in names)
    return next((pod.termination_reason or "it was deleted" for pod in deleted_pods), "")


def _mask_job_name(reason: str, job: str) -> str:
    """Replace the job's object names in `reason`, so that equal reasons are folded."""
    return re.sub(rf"{job}[\w-]*", "fabric-...", reason)
