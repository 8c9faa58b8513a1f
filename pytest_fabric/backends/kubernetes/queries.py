"""Lists API objects for the journal. Fields that no check reads may be secret and are dropped."""

from http import HTTPStatus
from typing import Any

from pytest_fabric.backends.kubernetes.api import ApiError, KubernetesClient, RawObject
from pytest_fabric.backends.kubernetes.parse_koordinator import ALLOCATION_ANNOTATION
from pytest_fabric.backends.kubernetes.parse_workloads import RESOURCE_NAME, is_json_object
from pytest_fabric.backends.kubernetes.state import ATTACHMENTS, POLICIES, SELECTED_NODES
from pytest_fabric.core.requests import Response, SchedulerQuery
from pytest_fabric.core.secrets import REDACTED

_KEEP_ALL = None
_NAME = {"metadata": {"name": _KEEP_ALL}}
_CONTAINER_STATE = [
    {
        "name": _KEEP_ALL,
        "state": {"waiting": _KEEP_ALL, "terminated": {"reason": _KEEP_ALL, "exitCode": _KEEP_ALL}},
    }
]
_RETAINED_FIELDS: dict[str, Any] = {
    SELECTED_NODES: _NAME,
    "nodes": {
        "metadata": {"name": _KEEP_ALL, "labels": _KEEP_ALL},
        "spec": {"taints": _KEEP_ALL, "unschedulable": _KEEP_ALL},
        "status": dict.fromkeys(("conditions", "allocatable", "capacity", "nodeInfo")),
    },
    "pods": {
        "metadata": {
            "name": _KEEP_ALL,
            "ownerReferences": _KEEP_ALL,
            "annotations": {ALLOCATION_ANNOTATION: _KEEP_ALL},
        },
        "spec": {"nodeName": _KEEP_ALL},
        "status": {
            **dict.fromkeys(("phase", "reason", "message", "conditions")),
            **dict.fromkeys(("initContainerStatuses", "containerStatuses"), _CONTAINER_STATE),
        },
    },
    "deployments": {**_NAME, "status": _KEEP_ALL},
    "devices": {**_NAME, "spec": _KEEP_ALL},
    **{policies: {**_NAME, "status": _KEEP_ALL} for policies in POLICIES.values()},
    ATTACHMENTS: {
        "metadata": {"name": _KEEP_ALL, "annotations": {RESOURCE_NAME: _KEEP_ALL}},
        "spec": {"config": _KEEP_ALL},
    },
}


def _filter_fields(value: Any, shape: Any) -> Any:
    if isinstance(shape, list) and isinstance(value, list):
        return [_filter_fields(entry, shape[0]) for entry in value]
    if isinstance(shape, dict) and isinstance(value, dict):
        return {key: _filter_fields(value[key], shape[key]) for key in shape if key in value}
    return value


def trim_object(resource: str, item: RawObject) -> RawObject:
    trimmed: RawObject = _filter_fields(item, _RETAINED_FIELDS[resource])
    if resource == ATTACHMENTS and (config := trimmed.get("spec", {}).get("config")):
        trimmed["spec"]["config"] = "{}" if is_json_object(config) else REDACTED
    return trimmed


def get_query_namespace(query: SchedulerQuery, api: KubernetesClient) -> str | None:
    return next(iter(query.arguments), api.namespace if query.what == ATTACHMENTS else None)


def execute_query(query: SchedulerQuery, api: KubernetesClient) -> Response:
    try:
        if query.what == SELECTED_NODES:
            items = api.list("nodes", None, labelSelector=query.arguments[0])
        else:
            items = api.list(query.what, get_query_namespace(query, api))
    except ApiError as error:
        is_custom = query.what in (ATTACHMENTS, "devices", *POLICIES.values())
        if is_custom and error.status == HTTPStatus.NOT_FOUND:
            return {"items": [], "note": "the cluster has no CRD for this resource"}
        return {"error": str(error)}
    return {"items": [trim_object(query.what, item) for item in items]}
