"""Parses the result table of one run, whose rows may be split across lines."""

import re
from dataclasses import dataclass
from typing import NamedTuple

_TYPE_BYTES = {
    **dict.fromkeys(("int8", "uint8", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}
_HEADER = re.compile(
    r"\bsize\s+count\s+type(?:\s+redop)?(?P<root>\s+root)?"
    r"(?P<columns>\s+(?P<cpu>cpu)?time\s+algbw\s+busbw\s+(?P<check>#wrong|error)\b.*)"
)
_ROW_START = re.compile(
    rf"(?<![^\s:])(\d{{1,20}})\s+(\d{{1,20}})\s+({'|'.join(_TYPE_BYTES)})\b(?:\s+([a-z]+)\b)?"
)
_CELLS = re.compile(r"(?:\s*(?:N/A|-?\d{1,20}(?:\.\d{1,9})?(?:e[+-]\d\d)?)(?![\w.:+-])){0,64}")


class RoundedValue(NamedTuple):
    """A printed number, and the interval of values that round to it."""

    value: float
    low: float
    high: float

    @classmethod
    def parse(cls, text: str, min_decimals: int = 0) -> "RoundedValue":
        digits, _, exponent = text.partition("e")
        decimals = max(len(digits.partition(".")[2]), min_decimals)
        error = 0.5001 * 10.0 ** (int(exponent or 0) - decimals)
        value = float(text)
        return cls(value, max(value - error, 0.0), value + error)


class PlacementResult(NamedTuple):
    """The out-of-place or the in-place measurement of a row."""

    time_us: RoundedValue
    algbw: RoundedValue
    busbw: RoundedValue
    check: float | None  # The number of wrong values; in an old table, the maximum error.


@dataclass(frozen=True)
class PrintedRow:
    bytes: int
    per_rank: bool  # The count column refers to one rank's part of the buffer.
    reduces: bool
    rooted: bool
    placements: tuple[PlacementResult, PlacementResult]


@dataclass(frozen=True)
class TableHeader:
    has_root: bool
    # The number of columns from one time column to the next; -I 1 adds four.
    placement_width: int
    cpu_time: bool
    counts_wrong: bool

    @classmethod
    def parse(cls, line: str) -> "TableHeader | None":
        match = _HEADER.search(line)
        if match is None:
            return None
        columns = match["columns"].split()
        if columns[0] not in columns[4:]:
            return None
        placement_width = columns.index(columns[0], 4)
        return cls(
            bool(match["root"]), placement_width, bool(match["cpu"]), match["check"] == "#wrong"
        )


class TableParser:
    """Assembles table rows from lines and fragments of lines."""

    def __init__(self, header: TableHeader) -> None:
        self.header = header
        self.rows: list[PrintedRow] = []
        self._first_broken_size: int | None = None
        self._row_start: re.Match[str] | None = None
        self._cells: list[str] = []

    @property
    def broken_size(self) -> int | None:
        """The size of the first row that started but could not be parsed, or None."""
        if self._first_broken_size is None and self._row_start:
            return int(self._row_start[1])
        return self._first_broken_size

    def parse_line(self, line: str) -> bool:
        """Consume `line`, and return whether it contained a row or a fragment of one."""
        start = _ROW_START.search(line)
        if start:
            self._first_broken_size = self.broken_size
            self._row_start, self._cells = start, []
        elif not self._row_start:
            return False
        match = _CELLS.match(line, start.end() if start else 0)
        cells = match[0].split() if match else []
        self._cells += cells
        self._complete_row()
        return bool(start or cells)

    def _complete_row(self) -> None:
        width = self.header.placement_width
        cells = self._cells[self.header.has_root :]
        if self._row_start is None or len(cells) < width + 4:
            return
        size, count, data_type, operation = self._row_start.groups()
        out_of_place, in_place = (
            _parse_placement(cells[:4]),
            _parse_placement(cells[width : width + 4]),
        )
        if out_of_place and in_place and len(cells) <= 2 * width:
            per_rank = int(count) * _TYPE_BYTES[data_type] != int(size)
            reduces = operation not in (None, "none")
            rooted = self.header.has_root and self._cells[0] != "-1"
            self.rows.append(
                PrintedRow(int(size), per_rank, reduces, rooted, (out_of_place, in_place))
            )
        else:
            self._first_broken_size = self.broken_size
        self._row_start = None


def _parse_placement(cells: list[str]) -> PlacementResult | None:
    time, algbw, busbw, check = cells
    if "N/A" in (time, algbw, busbw) or any(cell[0] == "-" for cell in cells):
        return None
    check_value = None if check == "N/A" else float(check)
    return PlacementResult(
        RoundedValue.parse(time), _parse_bandwidth(algbw), _parse_bandwidth(busbw), check_value
    )


def _parse_bandwidth(text: str) -> RoundedValue:
    """Parse a bandwidth. Below 1000 it has two decimals, so a missing digit is an error."""
    return RoundedValue.parse(text, min_decimals=2 if float(text) < 1000 else 0)


def infer_collective(row: PrintedRow) -> str | None:
    """Return the only collective that can print `row`, or None if it is ambiguous.

    Logs before nccl-tests 2.16.7 do not name the collective.
    """
    out_of_place, in_place = row.placements
    if out_of_place.busbw.value == 0:
        return None
    both_checked = in_place.check is not None
    # alltoall and sendrecv have no in-place form whose data could be checked.
    only_out_of_place_checked = out_of_place.check is not None and not both_checked
    if row.rooted:
        return "reduce" if row.reduces else None if row.per_rank else "broadcast"
    if row.per_rank:
        if row.reduces:
            return "reduce_scatter"
        if both_checked and out_of_place.busbw.value < out_of_place.algbw.value:
            return "all_gather"
        return "alltoall" if only_out_of_place_checked else None
    if row.reduces and (both_checked or out_of_place.busbw.low > out_of_place.algbw.high):
        return "all_reduce"
    return "sendrecv" if only_out_of_place_checked else None
