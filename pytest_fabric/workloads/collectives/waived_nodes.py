"""Decides whether nodes with a waived NCCL failure join the runs of all nodes.

Without its waiver, such a node would be excluded under `acceptance.min_nodes`. With it, the node
must not fail the runs of the other nodes.
"""

from collections.abc import Callable, Sequence


def find_excluded_nodes(
    nodes: Sequence[str], waived_nodes: Sequence[str], meets_thresholds: Callable[[list[str]], bool]
) -> set[str]:
    """Return the `waived_nodes` without which `nodes` pass; an empty set if that does not help."""

    def meets_thresholds_without(excluded: set[str]) -> bool:
        remaining = [node for node in nodes if node not in excluded]
        return len(remaining) > 1 and meets_thresholds(remaining)

    excluded = set(waived_nodes)
    if not excluded or meets_thresholds_without(set()) or not meets_thresholds_without(excluded):
        return set()
    for node in waived_nodes:
        if len(excluded) > 1 and meets_thresholds_without(excluded - {node}):
            excluded.remove(node)
    return excluded
