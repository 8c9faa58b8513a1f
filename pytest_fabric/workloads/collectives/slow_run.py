"""Finds the causes of a slow run in its log, such as a limiting variable or an unused rail."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.results import Finding
from pytest_fabric.fault_isolation.symptoms import Symptom
from pytest_fabric.workloads.collectives.algorithms import excludes_ring
from pytest_fabric.workloads.collectives.error_quotes import quote_warnings
from pytest_fabric.workloads.collectives.parse.model import NcclProcess
from pytest_fabric.workloads.collectives.plan import MeasurementSpec

# Values that limit the bandwidth of large messages, by variable.
_LIMITING_VALUES = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_P2P_LEVEL": "LOC|0",
    "NCCL_PROTO": r"LL|\^.*Simple.*",
    **dict.fromkeys(("NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"), "[1-8]"),
}


def attribute_slow_run(
    symptoms: Iterable[Symptom],
    spec: MeasurementSpec,
    processes: Sequence[NcclProcess],
    transport_findings: Iterable[Finding],
    lines: Iterable[str],
) -> list[Symptom]:
    """Replace the next step of each missed threshold with the causes that the log shows."""
    symptoms = list(symptoms)
    if not any(symptom.is_missed_threshold for symptom in symptoms):
        return symptoms
    causes = [f"{finding.problem} ({finding.found})" for finding in transport_findings]
    causes += _find_bandwidth_limits(processes, spec)
    causes += (str(quote) for quote in quote_warnings(lines))
    if not causes:
        return symptoms
    next_step = f"Correct what the log shows, and rerun: {'; '.join(dict.fromkeys(causes))}"
    return [
        replace(symptom, finding=replace(symptom.finding, next=next_step), has_known_cause=True)
        if symptom.is_missed_threshold
        else symptom
        for symptom in symptoms
    ]


def _find_bandwidth_limits(
    processes: Sequence[NcclProcess], spec: MeasurementSpec
) -> Iterator[str]:
    used_adapters: dict[str, set[str]] = {}
    for process in processes:
        for name, value in process.settings.items():
            if name in _LIMITING_VALUES and re.fullmatch(_LIMITING_VALUES[name], value, re.I):
                yield f"{name}={value}"
        # On more than two nodes a tree is slower than a ring, unless SHARP is used.
        algorithm = process.algorithm or ""
        if spec.node_count > 2 and excludes_ring(algorithm) and algorithm.lower().endswith("tree"):
            yield f"NCCL_ALGO={algorithm}"
        for index in process.used_adapters:
            used_adapters.setdefault(process.host, set()).update(process.adapters.get(index, ()))
    shm_hosts = {process.host for process in processes if process.shm_channels}
    if shm_hosts and spec.fabric.nvlink_gbs:
        yield f"GPUs on {fold(shm_hosts)} connect via SHM instead of NVLink"
    rdma = spec.group.expect.rdma
    if (
        rdma
        and not rdma.gpudirect
        and any(process.gdr_channels < process.channels for process in processes)
    ):
        yield "network connections without GDRDMA"
    rail_count = min(len(spec.ports), spec.gpus_per_node)
    for host, adapters in used_adapters.items():
        if spec.fabric.uses_network and 0 < len(adapters) < rail_count:
            yield f"{host} uses {len(adapters)} of {len(spec.ports)} rails"
