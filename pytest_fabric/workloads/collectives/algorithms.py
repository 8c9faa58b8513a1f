"""Interpret NCCL_ALGO."""

import re


def excludes_ring(setting: str | None) -> bool:
    """Return whether an NCCL_ALGO value forbids the ring algorithm for all_reduce.

    Examples: `Tree`, `^Ring`, `ring;allreduce:tree,nvlstree`. The last applicable list wins.
    """
    is_excluded = False
    for entry in re.sub(r"\s", "", setting or "").lower().split(";"):
        function, _, algorithms = entry.rpartition(":")
        if algorithms and function in ("", "allreduce"):
            lists_ring = "ring" in algorithms.removeprefix("^").split(",")
            is_excluded = lists_ring == algorithms.startswith("^")
    return is_excluded
