"""Reuses the built-in engine's ranks between measurements, and terminates them for other work."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_fabric.agent.protocol import Message
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import read_section
from pytest_fabric.core.requests import Response
from pytest_fabric.hardware.nvidia.parse import Driver

Sections = Mapping[str, Mapping[str, Any]]
_PASSIVE_READERS = {"nvml", "rdma", "kernel"}
# This is below the idle check's limit, so that idle ranks never count as another job.
_MAX_UNATTRIBUTED_BYTES = 128 << 20


@dataclass(frozen=True)
class RankGroupConfig:
    """The settings that ranks start with. NCCL reads them once, so they cannot be changed."""

    prelude: str
    gpu_count: int
    devices: frozenset[str] = frozenset()  # The entries of CUDA_VISIBLE_DEVICES, if it is set.

    def can_share_gpu(self, other: "RankGroupConfig") -> bool:
        return not (self.devices and other.devices) or bool(self.devices & other.devices)


@dataclass(frozen=True)
class RankGroup:
    node: str
    name: str
    config: RankGroupConfig


class RankGroupPool:
    def __init__(self, send_request: Callable[[str, Message, float], Response]) -> None:
        self._send_request = send_request
        self._names = itertools.count()
        self._idle: dict[str, list[RankGroup]] = {}
        self._lock = threading.Lock()

    def acquire_group(self, node: str, config: RankGroupConfig) -> RankGroup:
        for group in self._remove_idle_groups(
            node, lambda other: other != config and config.can_share_gpu(other)
        ):
            self.terminate_group(group)
        with self._lock:
            for group in self._idle.get(node, ()):
                if group.config == config:
                    self._idle[node].remove(group)
                    return group
        return RankGroup(node, f"group-{next(self._names)}", config)

    def release_group(self, group: RankGroup) -> None:
        with self._lock:
            self._idle.setdefault(group.node, []).append(group)

    def send_request(
        self, group: RankGroup, request: Message, timeout_seconds: float = 0
    ) -> Response:
        return self._send_request(
            group.node, {**request, "rank_group": group.name}, timeout_seconds
        )

    def terminate_group(self, group: RankGroup) -> Response:
        return self.send_request(group, {"do": "terminate_ranks"})

    def terminate_idle_groups(self, node: str) -> None:
        for group in self._remove_idle_groups(node, lambda _: True):
            self.terminate_group(group)

    def probe_node(
        self, node: str, sections: Sections, probe: Callable[[Sections], Response]
    ) -> Response:
        """Run `probe`, after terminating idle ranks unless they account for all GPU usage."""
        readers = {spec["read"] for spec in sections.values()}
        if self._idle.get(node) and readers <= _PASSIVE_READERS:
            if "nvml" not in readers:
                return probe(sections)
            if "nvml" in sections:
                response = probe({**sections, "nvml": {**sections["nvml"], "process_memory": True}})
                if _is_usage_attributed(response, self._count_ranks_by_gpu(node)):
                    return response
        self.terminate_idle_groups(node)
        return probe(sections)

    def _count_ranks_by_gpu(self, node: str) -> Counter[str]:
        responses = [
            self.send_request(group, {"do": "list_gpu_uuids"}) for group in list(self._idle[node])
        ]
        return Counter(gpu for response in responses for gpu in response.get("gpus", ()))

    def _remove_idle_groups(
        self, node: str, predicate: Callable[[RankGroupConfig], bool]
    ) -> list[RankGroup]:
        with self._lock:
            idle = self._idle.get(node, [])
            self._idle[node] = [group for group in idle if not predicate(group.config)]
            return [group for group in idle if predicate(group.config)]


def _is_usage_attributed(response: Response, rank_counts: Counter[str]) -> bool:
    """Store each GPU's rank count in `response`; return whether the ranks are the only users."""
    try:
        nvml = read_section(response, "nvml", "the GPUs")
        for gpu, readings in zip(Driver(nvml).gpus, nvml.raw["gpus"], strict=True):
            uuid_hex = gpu.uuid.removeprefix("GPU-").replace("-", "").lower()
            readings["OwnWorkers"] = rank_counts[uuid_hex]
        return not any(
            gpu.processes or (gpu.used_bytes or 0) > _MAX_UNATTRIBUTED_BYTES
            for gpu in Driver(nvml).gpus
        )
    except Unknown:
        return False
