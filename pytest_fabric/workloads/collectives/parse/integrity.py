"""Detects a missing or altered row from the redundancy in an nccl-tests log.

Each `check_` function returns a description of the first inconsistency, or None.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

from pytest_fabric.workloads.collectives.parse.table import PlacementResult, PrintedRow

_ALIGNMENT = 16  # Each rank's part of a buffer is rounded down to a multiple of this.
_MAX_RANK_COUNT = 2**17
_MIN_UNROUNDED_BYTES = 2**20  # From this size on, rounding does not affect the step.

Interval = tuple[float, float]


@dataclass(frozen=True)
class BannerSweep:
    """The message sizes that the `nThread` banner line declares."""

    first: int
    last: int
    step: int
    is_geometric: bool

    def list_sizes(self, max_count: int) -> list[int]:
        sizes = [min(self.first, self.last)]
        while len(sizes) < max_count:
            size = sizes[-1] * self.step if self.is_geometric else sizes[-1] + self.step
            if not sizes[-1] < size <= self.last:
                break
            sizes.append(size)
        return sizes


def check_banner_sizes(
    sizes: Sequence[int], sweep: BannerSweep, rank_count: int | None
) -> str | None:
    """Check that `sizes` are complete sweeps: one for each type, operation, root and cycle."""
    expected = sweep.list_sizes(max_count=len(sizes) + 1)
    rounding = _ALIGNMENT * (rank_count or _MAX_RANK_COUNT)
    for size, requested_size in zip(sizes, cycle(expected)):
        if not requested_size - rounding < size <= requested_size:
            return f"The banner implies a row of {requested_size} bytes where the table has {size}."
    if remainder := len(sizes) % len(expected):
        return f"The table ends before the row of {expected[remainder]} bytes."
    return None


def check_size_progression(sizes: Sequence[int]) -> str | None:
    """Check that `sizes` grow by a constant factor or step, for a log without a banner."""
    min_size = 1 if all(size.bit_count() <= 1 for size in sizes) else _MIN_UNROUNDED_BYTES
    pairs = [(low, high) for low, high in pairwise(sizes) if min_size <= low < high]
    factors = [high / low for low, high in pairs]
    steps = [high - low for low, high in pairs]
    if not pairs or _is_constant(steps) or (min(factors) > 1.8 and _is_constant(factors)):
        return None
    gaps = factors if min(factors) > 1.8 else steps
    low, high = max(zip(gaps, pairs, strict=True))[1]
    return f"A row is missing between those of {low} and {high} bytes."


def _is_constant(values: Sequence[float]) -> bool:
    return max(values) < 1.2 * min(values)


def check_average(rows: Sequence[PrintedRow], average: float) -> str | None:
    """Check that the mean busbw of `rows` equals the footer's `average`, within rounding."""
    values = [placement.busbw for row in rows for placement in row.placements]
    mean, low, high = (sum(column) / len(values) for column in zip(*values, strict=True))
    # The footer has six significant digits.
    if low * (1 - 1e-5) <= average <= high * (1 + 1e-5):
        return None
    return (
        f"The rows average {mean:.6g} GB/s but the footer reports {average:g}, "
        "so a row is missing or was altered."
    )


def check_algbw(rows: Sequence[PrintedRow], rank_count: int | None) -> str | None:
    """Check that algbw is size divided by time.

    hypercube, and gather and scatter in old releases, omit one rank's part of the size.
    """
    factors = [1.0, (rank_count - 1) / rank_count] if rank_count else None
    size = _find_inconsistent_size(rows, _compute_algbw_factor, factors, valid_range=(0.5, 1.0))
    if size is None:
        return None
    return f"In the row of {size} bytes, algbw does not follow from size and time."


def check_busbw(
    rows: Sequence[PrintedRow], rank_count: int | None, collective: str | None
) -> str | None:
    """Check that busbw is algbw times the factor for `collective` and `rank_count`."""
    factors = None
    if rank_count:
        rank_fraction = (rank_count - 1) / rank_count
        factors = [2 * rank_fraction] if collective == "all_reduce" else [1.0, rank_fraction]
        factors += [2 * rank_fraction] if collective is None else []
    size = _find_inconsistent_size(rows, _compute_busbw_factor, factors, valid_range=(0.0, 2.0))
    if size is None:
        return None
    rank_clause = f" and the number of ranks listed ({rank_count})" if rank_count else ""
    return f"In the row of {size} bytes, busbw does not follow from algbw{rank_clause}."


def _compute_algbw_factor(size: int, placement: PlacementResult) -> Interval:
    if size == 0:
        return (0.0, math.inf) if placement.algbw.value == 0 else (math.inf, math.inf)
    scale = 1000 / size
    return (
        placement.algbw.low * placement.time_us.low * scale,
        placement.algbw.high * placement.time_us.high * scale,
    )


def _compute_busbw_factor(size: int, placement: PlacementResult) -> Interval:
    high = placement.busbw.high / placement.algbw.low if placement.algbw.low else math.inf
    return placement.busbw.low / placement.algbw.high, high


def _find_inconsistent_size(
    rows: Sequence[PrintedRow],
    compute_factor: Callable[[int, PlacementResult], Interval],
    factors: Sequence[float] | None,
    valid_range: Interval,
) -> int | None:
    """Return the size of a row that contradicts the best of `factors`, or None.

    If `factors` is None, all rows must agree on some factor in `valid_range`.
    """
    intervals = [
        (row.bytes, compute_factor(row.bytes, placement))
        for row in rows
        for placement in row.placements
    ]
    if factors is None:
        low, high = valid_range
        for size, interval in reversed(intervals):
            low, high = max(low, interval[0]), min(high, interval[1])
            if low > high:
                return size
        return None
    outlier_sizes = [
        [size for size, (low, high) in intervals if not low <= factor <= high] for factor in factors
    ]
    best_fit_outliers = min(outlier_sizes, key=len)
    return best_fit_outliers[0] if best_fit_outliers else None
