"""The public API for checks of NCCL collectives."""

from pytest_fabric.fault_isolation.causes import BISECTION_KINDS
from pytest_fabric.workloads.collectives.device_selection import select_devices
from pytest_fabric.workloads.collectives.evaluation import (
    CollectiveResult,
    collect_findings,
    collect_transport_findings,
)
from pytest_fabric.workloads.collectives.plan import Scope
from pytest_fabric.workloads.collectives.pool import MIG_REASON, NO_PEER_REASON, CollectivePool
from pytest_fabric.workloads.collectives.workload import CollectiveWorkload

__all__ = [
    "BISECTION_KINDS",
    "MIG_REASON",
    "NO_PEER_REASON",
    "CollectivePool",
    "CollectiveResult",
    "CollectiveWorkload",
    "Scope",
    "collect_findings",
    "collect_transport_findings",
    "select_devices",
]
