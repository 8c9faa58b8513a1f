"""A run's connection to a Kubernetes cluster."""

import threading
import time
from functools import cached_property
from typing import override

from pytest_fabric.backends import cleanup_warning
from pytest_fabric.backends.jobs import (
    JobLauncher,
)
from pytest_fabric.backends.kubernetes import queries
from pytest_fabric.backends.kubernetes.api import ApiError, KubernetesClient
from pytest_fabric.backends.kubernetes.job_manager import JobManager
from pytest_fabric.backends.kubernetes.manifests import RUN_LABEL
from pytest_fabric.backends.kubernetes.mpijob_launcher import MpiJobLauncher
from pytest_fabric.backends.kubernetes.parse_nodes import KubeNode
from pytest_fabric.backends.kubernetes.parse_objects import parse_object_list
from pytest_fabric.backends.kubernetes.permissions import check_permissions
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.pod_launcher import PodLauncher
from pytest_fabric.backends.kubernetes.rules import list_awaited_taints
from pytest_fabric.backends.kubernetes.state import PROBE_POD, KubernetesState, make_query
from pytest_fabric.backends.kubernetes.transport import PodTransport
from pytest_fabric.backends.protocol import BackendSession, StatusCallback
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError, Unknown
from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.requests import Response, SchedulerQuery
from pytest_fabric.rpc.pool import AgentPool

_TAINT_POLL_SECONDS = 2


class KubernetesSession(BackendSession):
    def __init__(self, target: Target, report_status: StatusCallback) -> None:
        super().__init__(target)
        self._report_status = report_status
        self._settings = get_kubernetes_config(target.default_group)
        self._api = KubernetesClient(self._settings, target.settings.access.connect_timeout)
        self._job_manager = JobManager(self._api, report_status)
        # Cached, so that pod placement and the checks use the same responses.
        self._responses: dict[SchedulerQuery, Response] = {}
        self._query_lock = threading.Lock()
        self._state = KubernetesState(self.query)

    @override
    def discover_nodes(self) -> tuple[Host, ...]:
        selector = self._settings.selector
        try:
            names = self._state.list_selected_nodes(selector)
        except Unknown as error:
            raise InputError(error.reason) from None
        if not names:
            message = f"no node matches the selector {selector}"
            raise self.target.document.make_error(("kubernetes", "selector"), message)
        return tuple(Host(name, name) for name in sorted(names))

    @override
    def query(self, request: SchedulerQuery) -> Response:
        if request.what == PROBE_POD:
            pods = self._transport.first_pods
            return {
                "items": [
                    queries.trim_object("pods", pods[n]) for n in request.arguments if n in pods
                ]
            }
        with self._query_lock:
            if request not in self._responses:
                is_node_query = request.what == "nodes"
                self._responses[request] = (
                    self._wait_for_ready_nodes()
                    if is_node_query
                    else queries.execute_query(request, self._api)
                )
            return self._responses[request]

    @override
    def create_transport(self) -> PodTransport:
        check_permissions(self.target, self._api)
        return self._transport

    @override
    def create_launcher(self, agents: AgentPool) -> JobLauncher:
        pod_launcher = PodLauncher(agents, self.target, self._transport)
        if any(get_kubernetes_config(group).launcher == "mpijob" for group in self.target.groups):
            return MpiJobLauncher(
                pod_launcher, self.target, self._state, self._transport, self._job_manager
            )
        return pod_launcher

    @override
    def close(self) -> None:
        selector_options = f"-n {self._api.namespace} -l {RUN_LABEL}={self._job_manager.run_id}"
        try:
            if stuck_pods := self._job_manager.close():
                reason = f"the run's pod on {fold(p.node for p in stuck_pods)} did not terminate"
                consequence = "If its kubelet does not recover"
                cleanup_warning.warn_cleanup_failed(
                    self.target,
                    reason,
                    consequence,
                    f"kubectl delete pod --force {selector_options}",
                )
        except ApiError as error:
            consequence = "The run's pods may keep their GPUs allocated"
            cleanup_warning.warn_cleanup_failed(
                self.target, str(error), consequence, f"kubectl delete job {selector_options}"
            )
        self._api.close()

    @cached_property
    def _transport(self) -> PodTransport:
        return PodTransport(self.target, self._state, self._job_manager)

    def _wait_for_ready_nodes(self) -> Response:
        """List the nodes once their health-check taints are removed or have timed out."""
        started_at, target_nodes = time.monotonic(), set(self.target.nodes)
        while "items" in (response := queries.execute_query(make_query("nodes"), self._api)):
            waiting = {
                node.name: taints[0].key
                for node in parse_object_list(response, KubeNode, "nodes")
                if node.name in target_nodes
                and (taints := list_awaited_taints(node, group := self.target.get_group(node.name)))
                and time.monotonic() - started_at < get_kubernetes_config(group).ready_timeout
            }
            if not waiting:
                break
            self._report_status(
                f"{fold(waiting)}: waiting for removal of the taint {min(waiting.values())}"
            )
            time.sleep(_TAINT_POLL_SECONDS)
        return response
