"""Connects to each node through a probe pod that is allocated the node's GPUs."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from pytest_fabric.backends.kubernetes import manifests
from pytest_fabric.backends.kubernetes.api import ApiError, RawObject
from pytest_fabric.backends.kubernetes.exec_pipe import ExecPipe
from pytest_fabric.backends.kubernetes.job_manager import JobManager, PodStartError
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.rules import find_pod_blocker
from pytest_fabric.backends.kubernetes.state import KubernetesState
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import Pipe, UnreachableError

POD_START_NEXT_STEP = (
    "This is not a hardware fault. Check the image, the namespace's policies and quotas, "
    "and that no other pod uses the GPUs."
)
POD_LOST_NEXT_STEP = "Find the cause, such as a drain, a preemption or an OOM kill, and run again."


@dataclass
class _NodePod:
    # Reused by all pods of a node in one run, because NCCL's log identifies nodes by it.
    hostname: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    job: str | None = None
    pipe: ExecPipe | None = None


class PodTransport:
    def __init__(self, target: Target, state: KubernetesState, job_manager: JobManager) -> None:
        # Each node's first pod, captured when it started.
        self.first_pods: dict[str, RawObject] = {}
        self._target = target
        self._state = state
        self._job_manager = job_manager
        self._node_pods = {
            node: _NodePod(f"fabric-{job_manager.run_id}-node{number}")
            for number, node in enumerate(target.nodes, start=1)
        }

    def open(self, host: Host, argv: Sequence[str]) -> Pipe:
        node_pod = self._node_pods[host.name]
        try:
            if blocker := find_pod_blocker(
                host.name, self._target.get_group(host.name), self._state
            ):
                check, finding = blocker
                raise UnreachableError(
                    finding.problem, finding.next, is_node_fault=False, cause=check
                )
            with node_pod.lock:
                name = self._start_pod(host.name, node_pod)
                node_pod.pipe = ExecPipe(
                    self._job_manager.api.execute(name, manifests.CONTAINER_NAME, tuple(argv))
                )
                return node_pod.pipe
        except (ApiError, PodStartError, Unknown) as error:
            raise UnreachableError(str(error), POD_START_NEXT_STEP, is_node_fault=False) from None

    @contextmanager
    def release_nodes(self, nodes: Sequence[str]) -> Iterator[None]:
        """Delete the pods of `nodes` to release their GPUs; the next request recreates them."""
        with ExitStack() as stack:
            node_pods = [self._node_pods[node] for node in sorted(nodes)]
            for node_pod in node_pods:
                stack.enter_context(node_pod.lock)
            self._delete_pods(node_pods)
            yield

    def get_job_names(self, nodes: Iterable[str]) -> dict[str, str | None]:
        """Return the current Job name by node. It changes whenever the node's pod is recreated."""
        return {node: self._node_pods[node].job for node in nodes}

    def find_lost_pod(self, nodes: Sequence[str]) -> str | None:
        """Return why a pod on one of `nodes` terminated, or None. May raise ApiError."""
        running = {
            run_pod.get_label(manifests.JOB_LABEL): run_pod
            for run_pod in self._job_manager.list_pods()
        }
        for node, job in self.get_job_names(nodes).items():
            if reason := running[job].termination_reason if job in running else "it was deleted":
                return f"the pod on {node} terminated: {reason}"
        return None

    def close(self) -> None:
        for node_pod in self._node_pods.values():
            if node_pod.pipe:
                node_pod.pipe.close()

    def _start_pod(self, node: str, node_pod: _NodePod) -> str:
        self._delete_pods([node_pod])  # Always create a new pod: the old one may have been evicted.
        group, job_manager = self._target.get_group(node), self._job_manager
        node_pod.job = job_manager.generate_job_name()
        job_manager.create(
            "jobs",
            manifests.build_node_job(
                group, job_manager.run_id, node_pod.job, node, node_pod.hostname
            ),
        )
        try:
            timeout_seconds = get_kubernetes_config(group).start_timeout
            running = job_manager.wait_until_running(node_pod.job, [node], 1, timeout_seconds)[0]
        except PodStartError:
            self._delete_pods([node_pod])  # A pending pod must not allocate the GPUs later.
            raise
        self.first_pods.setdefault(node, dict(running.readings.raw))
        return running.name

    def _delete_pods(self, node_pods: list[_NodePod]) -> None:
        for node_pod in node_pods:
            if node_pod.pipe:
                node_pod.pipe.close()
        if jobs := [node_pod.job for node_pod in node_pods if node_pod.job]:
            self._job_manager.delete(*jobs)
        for node_pod in node_pods:
            node_pod.job = node_pod.pipe = None
