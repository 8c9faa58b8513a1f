"""Verifies the RBAC permissions of a run before it creates any object."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_fabric.backends.kubernetes.api import API_VERSIONS, ApiError, KubernetesClient
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.queries import get_query_namespace
from pytest_fabric.backends.kubernetes.state import SELECTED_NODES, list_queries
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError

_POD_VERBS = {
    "jobs": ("create", "get", "deletecollection"),
    "pods": ("list",),
    "pods/exec": ("create", "get"),  # The verb for a WebSocket depends on the version.
    "events": ("list",),
}
_MPI_JOB_VERBS = {"mpijobs": ("create", "get"), "pods/log": ("get",)}


class Permission(NamedTuple):
    verb: str
    resource: str
    namespace: str | None

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}" + (f" in {self.namespace}" if self.namespace else "")


def _list_required_permissions(target: Target, api: KubernetesClient) -> Iterator[Permission]:
    yield Permission("list", "nodes", None)
    for settings in map(get_kubernetes_config, target.groups):
        verbs_by_resource = _POD_VERBS | (_MPI_JOB_VERBS if settings.launcher == "mpijob" else {})
        for resource, verbs in verbs_by_resource.items():
            yield from (Permission(verb, resource, api.namespace) for verb in verbs)
        for query in (query for query in list_queries(settings) if query.what != SELECTED_NODES):
            yield Permission("list", query.what, get_query_namespace(query, api))


def _is_granted(permission: Permission, api: KubernetesClient) -> bool:
    resource, _, subresource = permission.resource.partition("/")
    attributes = {
        "verb": permission.verb,
        "group": API_VERSIONS[resource].rpartition("/")[0],
        "resource": resource,
        "subresource": subresource,
        "namespace": permission.namespace or "",
    }
    review = {"spec": {"resourceAttributes": attributes}}
    response = api.create("selfsubjectaccessreviews", review, namespaced=False)
    return response.get("status", {}).get("allowed") is True


def check_permissions(target: Target, api: KubernetesClient) -> None:
    try:
        denied = [
            permission
            for permission in dict.fromkeys(_list_required_permissions(target, api))
            if not _is_granted(permission, api)
        ]
    except ApiError as error:
        raise InputError(f"cannot use Kubernetes: {error}") from None
    if denied:
        raise InputError(
            f"this account lacks the RBAC permissions to {', '.join(map(str, denied))}. "
            "docs/kubernetes.md lists the required roles."
        )
