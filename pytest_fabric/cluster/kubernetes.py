"""The public API for checks of Kubernetes."""

from pytest_fabric.backends.kubernetes.collect import create_state
from pytest_fabric.backends.kubernetes.pod_config import (
    compute_gpu_resources,
    compute_mig_resources,
    count_virtual_functions,
    get_kubernetes_config,
    uses_pods,
)
from pytest_fabric.backends.kubernetes.rules import (
    check_allocatable,
    check_attachments,
    check_ready,
    check_schedulable,
    describe_stopped_operator,
    format_resources,
    get_allocatable_gpus,
)
from pytest_fabric.backends.kubernetes.state import POLICIES, KubernetesState

__all__ = [
    "POLICIES",
    "KubernetesState",
    "check_allocatable",
    "check_attachments",
    "check_ready",
    "check_schedulable",
    "compute_gpu_resources",
    "compute_mig_resources",
    "count_virtual_functions",
    "create_state",
    "describe_stopped_operator",
    "format_resources",
    "get_allocatable_gpus",
    "get_kubernetes_config",
    "uses_pods",
]
