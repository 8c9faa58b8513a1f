"""Finds the conditions that keep a probe pod from being scheduled on a node."""

from collections.abc import Iterator, Mapping
from functools import partial

from pytest_fabric.backends.kubernetes import pod_config
from pytest_fabric.backends.kubernetes.config import Toleration
from pytest_fabric.backends.kubernetes.parse_nodes import CORDON_TAINT, KubeNode, Taint
from pytest_fabric.backends.kubernetes.parse_objects import format_reason, get_text
from pytest_fabric.backends.kubernetes.parse_workloads import RESOURCE_NAME
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.state import KubernetesState
from pytest_fabric.config.group import Group
from pytest_fabric.core.quantities import parse_quantity
from pytest_fabric.core.results import Finding

_CODE_BY_CONDITION = {
    "MemoryPressure": "memory-pressure",
    "DiskPressure": "disk-pressure",
    "PIDPressure": "pid-pressure",
    "NetworkUnavailable": "network-unavailable",
}
_SOURCE = "Kubernetes"
_BUNDLED_DEPLOYMENT = "node-feature-discovery"  # Helm prefixes this name with the operator's.


def check_ready(node: KubeNode | None) -> Iterator[Finding]:
    if node is None:
        yield Finding(
            "the node is not registered in Kubernetes",
            "no such Node",
            "Ready",
            _SOURCE,
            "Join it to the cluster, or correct its name in the target.",
            code="node-not-registered",
        )
        return
    next_step = "Read `kubectl describe node` and the kubelet's log."
    if not node.has_condition("Ready"):
        ready = node.get_condition("Ready")
        status = get_text(ready, "status") or "not reported"
        actual = f"Ready is {status}. {format_reason(ready)}".strip()
        yield Finding(
            "the node is NotReady", actual, "Ready is True", _SOURCE, next_step, code="not-ready"
        )
    for condition, code in _CODE_BY_CONDITION.items():
        if node.has_condition(condition):
            actual = format_reason(node.get_condition(condition)) or "True"
            problem = f"the node condition {condition} is True"
            yield Finding(problem, actual, "False", _SOURCE, next_step, code=code)


def list_awaited_taints(node: KubeNode, group: Group) -> list[Taint]:
    awaited_keys = get_kubernetes_config(group).wait_for_taints
    return [taint for taint in node.taints if taint.key in awaited_keys]


def check_schedulable(node: KubeNode, group: Group) -> Iterator[Finding]:
    settings = get_kubernetes_config(group)
    for taint in node.taints:
        is_tolerated = any(_matches_taint(toleration, taint) for toleration in settings.tolerations)
        if taint in list_awaited_taints(node, group):
            yield Finding(
                "a health-check taint was not removed within kubernetes.ready_timeout",
                f"the taint {taint}",
                f"removed within {settings.ready_timeout:g} s",
                group.document.source("kubernetes", "ready_timeout"),
                "Read the log of the DaemonSet that removes it. A new node may need longer.",
                code="health-check-taint",
            )
        elif taint.key == CORDON_TAINT:
            yield Finding(
                "the node is cordoned",
                "SchedulingDisabled",
                "schedulable",
                _SOURCE,
                "Find out why, then run `kubectl uncordon`.",
                severity="warning" if is_tolerated else "failed",
                code="cordoned",
            )
        elif not is_tolerated:
            yield Finding(
                "the node has an untolerated taint",
                str(taint),
                "none",
                group.document.source("kubernetes", "tolerations"),
                "Find out who set it. If it is intended, add it to kubernetes.tolerations.",
                code="untolerated-taint",
            )


def _matches_taint(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.key in (None, taint.key)
        and toleration.effect in (None, taint.effect)
        and (toleration.operator == "Exists" or (toleration.value or "") == taint.value)
    )


def get_allocatable_gpus(node: KubeNode, group: Group) -> dict[str, int]:
    if get_kubernetes_config(group).koordinator:
        return {
            name: count
            for name, count in node.devices.items()
            if name == pod_config.KOORDINATOR_GPU
        }
    devices = node.devices.items()
    return {
        name: count
        for name, count in devices
        if name == pod_config.GPU_RESOURCE or name.startswith(pod_config.MIG_RESOURCE_PREFIX)
    }


def format_resources(resources: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in sorted(resources.items())) or "none"


def check_allocatable(node: KubeNode, group: Group) -> Iterator[Finding]:
    settings = get_kubernetes_config(group)
    if gpu_count := pod_config.count_node_gpus(group):
        allocatable = get_allocatable_gpus(node, group)
        expected = pod_config.compute_gpu_resources(group, gpu_count)
        if allocatable != expected:
            key = "kubernetes.node_gpus" if settings.node_gpus else "gpus.count"
            yield Finding(
                "the allocatable GPU resources differ from the target",
                format_resources(allocatable),
                format_resources(expected),
                group.expectations["mig" if group.uses_mig else key].source,
                "Read the device plugin's log: it marks a GPU unhealthy if it is lost or logs an "
                "Xid.",
                code="allocatable-gpu-mismatch",
            )
    requested = {
        name: int(parse_quantity(quantity) or 0)
        for name, quantity in settings.resources.items()
        if "/" in name
    }
    for name, minimum in (requested | pod_config.compute_network_resources(group)).items():
        if (actual := node.devices.get(name, 0)) < minimum:
            path = ("kubernetes", "resources", name) if name in requested else ("expect", "rdma")
            yield Finding(
                "an allocatable resource is below the pod's request",
                str(actual),
                f"at least {minimum}",
                group.document.source(*path),
                "Check the adapters' sriov_numvfs, and read their device plugin's log.",
                name,
                code="insufficient-resource",
            )


def check_attachments(node: str, group: Group, state: KubernetesState) -> Iterator[Finding]:
    names = get_kubernetes_config(group).list_attachments(node)
    defined = state.find_attachments(names)
    make_finding = partial(
        Finding,
        source=group.document.source("kubernetes", "attachments"),
        next="Create or correct the NetworkAttachmentDefinition, or its name in the target.",
    )
    for name in dict.fromkeys(names):
        if name not in defined:
            problem = "a NetworkAttachmentDefinition does not exist"
            yield make_finding(problem, "absent", "present", device=name, code="attachment-missing")
        elif not defined[name].is_readable:
            problem = "a NetworkAttachmentDefinition has an invalid spec.config"
            yield make_finding(
                problem, "not JSON", "a JSON object", device=name, code="attachment-invalid"
            )
    if set(names) <= defined.keys():
        vf_count = pod_config.count_virtual_functions(group)
        for resource in pod_config.compute_network_resources(group):
            bound_count = sum(defined[name].resource == resource for name in names)
            if bound_count != vf_count:
                yield make_finding(
                    "the attachments' resourceName does not match the requested VFs",
                    f"{bound_count} with {RESOURCE_NAME}: {resource}",
                    str(vf_count),
                    code="attachment-resource-mismatch",
                )


def describe_stopped_operator(state: KubernetesState, operator: str, namespace: str) -> str:
    """Return why the operator's Deployment in `namespace` is unavailable, or "" if it runs."""
    deployments = [
        deployment
        for deployment in state.list_deployments(namespace)
        if f"{operator}-operator" in deployment.name and _BUNDLED_DEPLOYMENT not in deployment.name
    ]
    stopped = [
        f"{deployment.name} has no available pod"
        for deployment in deployments
        if not deployment.available_replicas
    ]
    return "; ".join(stopped) if deployments else "no deployment"


def find_pod_blocker(name: str, group: Group, state: KubernetesState) -> tuple[str, Finding] | None:
    """Return the id and first finding of the check that blocks a pod on node `name`, or None."""
    node = state.nodes.get(name)
    by_check = {"kubernetes.ready": check_ready(node)}
    if node:
        by_check["kubernetes.schedulable"] = check_schedulable(node, group)
        by_check["kubernetes.allocatable"] = check_allocatable(node, group)
        by_check["kubernetes.attachments"] = check_attachments(name, group, state)
    failures = (
        (check, finding)
        for check, findings in by_check.items()
        for finding in findings
        if finding.severity == "failed"
    )
    return next(failures, None)
