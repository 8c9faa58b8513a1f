"""Parses the kernel's ring buffer, which drops the oldest records when it is full."""

from dataclasses import dataclass

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.patterns import match_all_items, match_reading
from pytest_fabric.core.raw_data import RawData

_RECORD = r"(?s)\d+,(\d{1,18}),(\d{1,18}),[^;]*;.*"  # Sequence number, microseconds since boot.


@dataclass(frozen=True)
class KernelRing:
    records: list[str]  # Only those that match RELEVANT_RECORD_PATTERN.
    dropped: int
    written: int
    oldest_uptime: float


def parse_kernel_ring(readings: RawData) -> KernelRing:
    if (record_count := readings.get("records", int)) == 0:
        raise Unknown("the kernel log is empty, as it is in some containers")
    dropped, microseconds = map(int, match_reading(readings, "first", _RECORD).groups())
    records = match_all_items(readings, "lines", _RECORD)
    return KernelRing(records, dropped, dropped + record_count, microseconds / 1e6)
