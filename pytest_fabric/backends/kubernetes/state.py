"""Defines the Kubernetes queries, and gives typed access to their responses."""

from collections.abc import Callable
from functools import cached_property

from pytest_fabric.backends.kubernetes.config import KubernetesConfig
from pytest_fabric.backends.kubernetes.parse_koordinator import (
    KoordinatorAllocation,
    KoordinatorDevice,
    KoordinatorDeviceList,
    parse_allocation,
)
from pytest_fabric.backends.kubernetes.parse_nodes import KubeNode
from pytest_fabric.backends.kubernetes.parse_objects import ApiObject, parse_object_list
from pytest_fabric.backends.kubernetes.parse_workloads import (
    Deployment,
    NetworkAttachment,
    OperatorPolicy,
    Pod,
)
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Response, SchedulerQuery

POLICIES = {"gpu": "clusterpolicies", "network": "nicclusterpolicies"}  # By operator.
ATTACHMENTS = "network-attachment-definitions"
SELECTED_NODES, PROBE_POD = "selected nodes", "own pod"


def make_query(resource: str, *arguments: str) -> SchedulerQuery:
    """Build a query. The argument is a selector for SELECTED_NODES, a node for PROBE_POD.

    For any other `resource`, the optional argument is a namespace.
    """
    return SchedulerQuery("kubernetes", resource, arguments)


def _split_namespace(attachment: str) -> list[str]:
    """Return the namespace of `attachment` as a list, which is empty if it has none."""
    return attachment.split("/")[:-1]


def list_queries(settings: KubernetesConfig) -> list[SchedulerQuery]:
    """Return the queries that checks need, except those for nodes and probe pods."""
    requests = [make_query(SELECTED_NODES, settings.selector)] if settings.count else []
    for operator, namespace in settings.operators:
        if namespace:
            requests.append(make_query("deployments", namespace))
        if namespace and operator in POLICIES:
            requests += [make_query(POLICIES[operator]), make_query("pods", namespace)]
    requests += [make_query(ATTACHMENTS, *_split_namespace(name)) for name in settings.attachments]
    return requests + [make_query("devices")] * bool(settings.koordinator)


class KubernetesState:
    """Parses each query's response once and caches the objects."""

    def __init__(self, execute_query: Callable[[SchedulerQuery], Response]) -> None:
        self._execute_query = execute_query
        self._objects_by_query: dict[SchedulerQuery, dict[str, ApiObject]] = {}
        self._daemon_pods: dict[str, dict[str, list[Pod]]] = {}

    def _get_objects[Kind: ApiObject](
        self, object_type: type[Kind], resource: str, *arguments: str
    ) -> dict[str, Kind]:
        request = make_query(resource, *arguments)
        if request not in self._objects_by_query:
            self._objects_by_query[request] = {
                api_object.name: api_object
                for api_object in parse_object_list(
                    self._execute_query(request), object_type, resource
                )
            }
        return self._objects_by_query[request]  # type: ignore[return-value]

    @cached_property
    def nodes(self) -> dict[str, KubeNode]:
        return self._get_objects(KubeNode, "nodes")

    def get_node(self, name: str) -> KubeNode:
        if name not in self.nodes:
            raise Unknown("the node is not registered in Kubernetes")
        return self.nodes[name]

    def list_selected_nodes(self, selector: str) -> list[str]:
        return list(self._get_objects(ApiObject, SELECTED_NODES, selector))

    def list_deployments(self, namespace: str) -> list[Deployment]:
        return list(self._get_objects(Deployment, "deployments", namespace).values())

    def list_policies(self, operator: str) -> list[OperatorPolicy]:
        return list(self._get_objects(OperatorPolicy, POLICIES[operator]).values())

    def get_daemon_pods(self, namespace: str) -> dict[str, list[Pod]]:
        """Return the DaemonSet pods in `namespace` by node."""
        if namespace not in self._daemon_pods:
            by_node: dict[str, list[Pod]] = {}
            for pod in self._get_objects(Pod, "pods", namespace).values():
                if pod.daemon_set:
                    by_node.setdefault(pod.node, []).append(pod)
            self._daemon_pods[namespace] = by_node
        return self._daemon_pods[namespace]

    def find_attachments(self, names: list[str]) -> dict[str, NetworkAttachment]:
        """Return the attachments in `names` that exist, by name."""
        attachments = {
            name: self._get_objects(NetworkAttachment, ATTACHMENTS, *_split_namespace(name)).get(
                name.split("/")[-1]
            )
            for name in names
        }
        return {name: attachment for name, attachment in attachments.items() if attachment}

    def list_koordinator_devices(self, node: str, kind: str) -> list[KoordinatorDevice]:
        """Return the devices of type `kind` in the Device object of `node`, if it has one."""
        devices = self._get_objects(KoordinatorDeviceList, "devices").get(node)
        return devices.filter_by_kind(kind) if devices else []

    def get_koordinator_allocation(self, node: str) -> KoordinatorAllocation:
        """Return the allocation of the probe pod on `node`, as captured when the pod started."""
        for pod in self._get_objects(Pod, PROBE_POD, node).values():
            return parse_allocation(pod)
        raise Unknown("the journal has no probe pod for the node")
