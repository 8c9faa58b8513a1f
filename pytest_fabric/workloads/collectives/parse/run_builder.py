"""Accumulates the parsed lines of one nccl-tests run, and validates the run."""

from dataclasses import dataclass, field, replace

from pytest_fabric.workloads.collectives.parse import integrity
from pytest_fabric.workloads.collectives.parse.integrity import BannerSweep
from pytest_fabric.workloads.collectives.parse.model import (
    InvalidReason,
    NcclRun,
    RankDevice,
    SizeResult,
)
from pytest_fabric.workloads.collectives.parse.table import (
    PrintedRow,
    TableParser,
    infer_collective,
)


@dataclass
class RunBuilder:
    """The mutable state of the run that is being parsed."""

    named_collective: str | None = None  # From the "Collective test starting" line.
    command_collective: str | None = None  # From a command line that a script echoed.
    sweep: BannerSweep | None = None
    banner_count: int = 0
    printed_by_other_rank: bool = False
    devices: list[RankDevice] = field(default_factory=list)
    devices_abridged: bool = False
    reduced_max_bytes: int | None = None
    table: TableParser | None = None
    out_of_bounds: list[int] = field(default_factory=list)
    rows_before_footer: int = 0
    averages: set[float] = field(default_factory=set)
    is_concluded: bool = False
    crash_line: str | None = None

    @property
    def has_started(self) -> bool:
        return bool(self.devices or self.table or self.out_of_bounds or self.crash_line)

    @property
    def is_finished(self) -> bool:
        return len(self.out_of_bounds) >= max(self.banner_count, 1)

    @property
    def _printed_rows(self) -> list[PrintedRow]:
        return self.table.rows if self.table else []

    def build(self) -> NcclRun:
        """Return the run; its `reason` and `problem` are set if it is invalid."""
        rank_numbers = sorted(device.rank for device in self.devices)
        is_complete_list = (
            rank_numbers == list(range(len(rank_numbers))) and not self.devices_abridged
        )
        run = NcclRun(
            collective=self._get_collective(),
            ranks=len(rank_numbers) if rank_numbers and is_complete_list else None,
            devices=tuple(self.devices),
            rows=tuple(self._convert_row(row) for row in self._printed_rows),
            average_busbw=min(self.averages) if len(self.averages) == 1 else None,
            out_of_bounds=max(self.out_of_bounds, default=None),
            groups=len({device.group for device in self.devices}) or 1,
            reduced_max_bytes=self.reduced_max_bytes,
            cpu_time=bool(self.table and self.table.header.cpu_time),
        )
        defect = self._find_defect(run)
        return replace(run, reason=defect[0], problem=defect[1]) if defect else run

    def _get_collective(self) -> str | None:
        largest_row = max(self._printed_rows, key=lambda row: row.bytes, default=None)
        return (
            self.named_collective
            or (largest_row and infer_collective(largest_row))
            or self.command_collective
        )

    def _convert_row(self, row: PrintedRow) -> SizeResult:
        out_of_place, in_place = row.placements
        check_values = [half.check for half in row.placements if half.check is not None]
        wrong_count = None
        if check_values and self.table and self.table.header.counts_wrong:
            wrong_count = round(sum(check_values))
        elif check_values and self.out_of_bounds == [0]:
            wrong_count = 0
        times = out_of_place.time_us.value, in_place.time_us.value
        return SizeResult(
            row.bytes, *times, out_of_place.busbw.value, in_place.busbw.value, wrong_count
        )

    def _find_defect(self, run: NcclRun) -> tuple[InvalidReason, str] | None:
        """Return the first reason why `run` is invalid and its description, or None."""
        if run.wrong:
            return "wrong_values", f"The data check of nccl-tests found wrong values ({run.wrong})."
        if self.crash_line:
            return "crash", f"The run failed: {self.crash_line}"
        if self._has_independent_copies():
            return "independent_copies", (
                "Independent copies of the test ran, so no data passed between the ranks. "
                "nccl-tests was built without MPI, or with another MPI than the launcher's."
            )
        if self.table is None or (self.is_finished and not run.rows):
            return "no_table", "The run has no table of measurements."
        if not self.is_finished or not (self.averages or self.is_concluded):
            location = (
                f"the row of {run.rows[-1].bytes} bytes" if run.rows else "the table's header"
            )
            return "truncated", f"The log is truncated after {location}: the footer is incomplete."
        damage = self._find_table_damage(run, self.table)
        return ("damaged_table", damage) if damage else None

    def _has_independent_copies(self) -> bool:
        """Return whether several processes each printed a run, as in a build without MPI."""
        return (
            max(self.banner_count, len(self.out_of_bounds)) > 1
            or self.printed_by_other_rank
            or len({device.rank for device in self.devices}) < len(self.devices)
        )

    def _find_table_damage(self, run: NcclRun, table: TableParser) -> str | None:
        if table.broken_size is not None:
            return f"The row of {table.broken_size} bytes cannot be parsed."
        if len(table.rows) > self.rows_before_footer:
            return "Rows follow the footer."
        rank_count = run.ranks and sum(
            device.group == self.devices[0].group for device in self.devices
        )
        damage = None
        # The rows of alltoallv report one rank's part of an uneven exchange.
        if self.named_collective != "alltoallv":
            damage = (
                self._find_missing_row([row.bytes for row in table.rows], rank_count)
                or (None if run.cpu_time else integrity.check_algbw(table.rows, rank_count))
                or integrity.check_busbw(table.rows, rank_count, self.named_collective)
            )
        if damage or run.average_busbw is None:
            return damage
        return integrity.check_average(table.rows, run.average_busbw)

    def _find_missing_row(self, sizes: list[int], rank_count: int | None) -> str | None:
        if self.sweep is None:
            return integrity.check_size_progression(sizes)
        sweep = replace(self.sweep, last=self.reduced_max_bytes or self.sweep.last)
        return integrity.check_banner_sizes(sizes, sweep, rank_count)
