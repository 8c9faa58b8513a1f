"""The maximum PCIe link and NVLink count of identical devices in a node's group.

That maximum is what the platform supports, even if the target does not state it.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress

from pytest_fabric.core.errors import Unknown
from pytest_fabric.hardware.node import Node
from pytest_fabric.hardware.nvidia.parse import Gpu
from pytest_fabric.hardware.peers import PeerComparator

PEER_SOURCE = "identical devices in the node's group"
type ValuesByKind = Callable[[Node], Iterable[tuple[Hashable, int]]]
_GPU_READERS: dict[str, Callable[[Gpu], int]] = {
    "pcie_generation": lambda gpu: gpu.pcie_generation,
    "pcie_width": lambda gpu: gpu.readings.get("MaxPcieLinkWidth", int),
    "nvlinks": lambda gpu: sum(gpu.nvlinks.values()),
}


def get_group_maxima(
    peers: PeerComparator, node: Node, attribute: str, read: ValuesByKind
) -> dict[Hashable, int]:
    """Return the maximum per kind of device, cached by `attribute` and group."""

    def compute_maxima() -> dict[Hashable, int]:
        maxima: dict[Hashable, int] = {}
        for values in peers.read_values(
            peers.list_group_nodes(node), lambda peer: list(read(peer))
        ).values():
            for kind, value in values:
                maxima[kind] = max(value, maxima.get(kind, value))
        return maxima

    return peers.compute_once(("maxima", attribute, node.group), compute_maxima)


def get_gpu_maximum(peers: PeerComparator, node: Node, gpu: Gpu, attribute: str) -> int:
    """Return the group's maximum pcie_generation, pcie_width or nvlinks for the model of `gpu`."""
    read_value = _GPU_READERS[attribute]

    def read_gpus(peer: Node) -> Iterator[tuple[Hashable, int]]:
        for peer_gpu in peer.gpus:
            with suppress(Unknown):
                yield peer_gpu.model, read_value(peer_gpu)

    return get_group_maxima(peers, node, attribute, read_gpus).get(gpu.model, read_value(gpu))
