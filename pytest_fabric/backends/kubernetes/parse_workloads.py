"""Parses Pods, Events, Deployments, operator policies and network attachments."""

import json

from pytest_fabric.backends.kubernetes.parse_objects import (
    ApiObject,
    format_reason,
    get_entries,
    get_nested,
    get_text,
)
from pytest_fabric.core.raw_data import RawData

RESOURCE_NAME = "k8s.v1.cni.cncf.io/resourceName"
_STARTUP_REASONS = ("ContainerCreating", "PodInitializing")
_FATAL_WAIT_REASONS = (
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CrashLoopBackOff",
)


class Pod(ApiObject):
    @property
    def node(self) -> str:
        return get_text(self.spec, "nodeName")

    @property
    def phase(self) -> str:
        return get_text(self.status, "phase")

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def termination_reason(self) -> str:
        """The reason why the pod is terminating or has terminated; empty otherwise."""
        if self.has_condition("DisruptionTarget"):
            return format_reason(self.get_condition("DisruptionTarget")) or "it was evicted"
        if get_text(get_nested(self.readings, "metadata"), "deletionTimestamp"):
            return "it was deleted"
        return (self.failure_reason or self.phase) if self.has_ended else ""

    @property
    def awaits_kubelet(self) -> bool:
        """Whether the pod is bound but has no startTime, which a kubelet sets before the pull."""
        return bool(self.node) and not get_text(self.status, "startTime")

    @property
    def daemon_set(self) -> str | None:
        owners = get_entries(get_nested(self.readings, "metadata"), "ownerReferences")
        return next(
            (o.get_text("name") for o in owners if get_text(o, "kind") == "DaemonSet"), None
        )

    @property
    def has_fatal_error(self) -> bool:
        """Whether the pod has terminated or is in a state that retries will not resolve."""
        waiting_states = (get_nested(state, "waiting") for state in self._states)
        return self.has_ended or any(
            get_text(waiting, "reason") in _FATAL_WAIT_REASONS for waiting in waiting_states
        )

    @property
    def failure_reason(self) -> str:
        """The reason in the pod's status why it is not running; empty if there is none."""
        for state in self._states:
            waiting, terminated = get_nested(state, "waiting"), get_nested(state, "terminated")
            if waiting.raw and get_text(waiting, "reason") not in _STARTUP_REASONS:
                return format_reason(waiting)
            if terminated.raw and (
                status := terminated.get_integer("exitCode", minimum=-(1 << 31))
            ):
                return f"exit status {status}, {format_reason(terminated)}"
        return format_reason(self.status) or format_reason(self.get_condition("PodScheduled"))

    @property
    def _states(self) -> list[RawData]:
        status_keys = ("initContainerStatuses", "containerStatuses")
        return [
            get_nested(status, "state")
            for key in status_keys
            for status in get_entries(self.status, key)
        ]


class KubeEvent(ApiObject):
    @property
    def object_name(self) -> str:
        return get_text(get_nested(self.readings, "involvedObject"), "name")

    @property
    def time(self) -> str:
        return str(self.readings.raw.get("lastTimestamp") or self.readings.raw.get("eventTime"))

    def __str__(self) -> str:
        return format_reason(self.readings)


class Deployment(ApiObject):
    @property
    def available_replicas(self) -> int:
        is_reported = "availableReplicas" in self.status.raw
        return self.status.get_integer("availableReplicas") if is_reported else 0


class OperatorPolicy(ApiObject):
    """The GPU Operator's ClusterPolicy, or the Network Operator's NicClusterPolicy."""

    @property
    def state(self) -> str:
        return get_text(self.status, "state") or "no state yet"

    @property
    def failure_reason(self) -> str:
        components = get_entries(self.status, "appliedStates")
        unready = [
            p.get_text("name")
            for p in components
            if get_text(p, "state") not in ("ready", "ignore")
        ]
        error = format_reason(self.get_condition("Error")) if self.has_condition("Error") else ""
        return "; ".join(filter(None, (error, *unready)))


class NetworkAttachment(ApiObject):
    @property
    def resource(self) -> str:
        return self.get_annotation(RESOURCE_NAME)

    @property
    def is_readable(self) -> bool:
        """Whether spec.config is valid JSON or absent; Multus then reads a file on the node."""
        return is_json_object(get_text(self.spec, "config") or "{}")


def is_json_object(config: str) -> bool:
    try:
        return isinstance(json.loads(config), dict)
    except (ValueError, RecursionError):
        return False
