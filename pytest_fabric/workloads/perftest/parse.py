"""Parses perftest's output. A file may contain several runs, or the client and server of one."""

import itertools
import math
import re
from dataclasses import dataclass, field

from pydantic import BaseModel, Field, FiniteFloat

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.tool_output import (
    UnexpectedOutputError,
    list_nonempty_lines,
    make_format_error,
    read_json,
    strip_formatting,
)

# perftest's MB/sec also means MiB/s.
_GBPS_PER_UNIT = {"Gb/sec": 1, "MB/sec": 8 * 2**20 / 1e9, "MiB/sec": 8 * 2**20 / 1e9}
_TITLE = re.compile(
    r"(?:RDMA_)?(Write|Read|Send|Atomic)\w* ([\w ]{0,40})(BW|Latency) Test", re.IGNORECASE
)
_HEADER = re.compile(r"#bytes\s+#iterations\s+(BW peak|t_min|t_avg)\[(Gb/sec|Mi?B/sec|usec)\].*")
_JSON_REPORT = re.compile(r'\{\s*"(?:test_info|results)"')
_SIZE, _DECIMAL = r"(\d{1,12})\s+\d{1,20}", r"\s+(\d{1,12}\.\d{2,12})"
_BANDWIDTH = re.compile(rf"{_SIZE}{_DECIMAL * 2}\s+(\d{{1,6}}\.\d{{6}})(?:\s+[\d.]+)?")
_LATENCY = re.compile(rf"{_SIZE}{_DECIMAL * 4}(?:\s+[\d.]+){{0,4}}")
_TIMED_LATENCY = re.compile(rf"{_SIZE}{_DECIMAL * 2}(?:\s+[\d.]+)?")
_SETTING = re.compile(r"\b(Device|Link type|Dual-port)\s*: (\S+)")
_ADDRESS = re.compile(r"(local|remote) address:\s+LID (\w+).*")
_FAILURE = re.compile(
    r"(Couldn't|Unable to|Failed to|Failed status|Completion with error)\b.*", re.IGNORECASE
)


@dataclass(frozen=True)
class BandwidthRow:
    bytes: int
    peak: float  # This and `average` are in the table's unit.
    average: float
    mpps: float
    gbps: float


@dataclass(frozen=True)
class LatencyRow:
    bytes: int
    t_min: float | None  # A timed run (-D) reports only `t_avg`.
    t_max: float | None
    t_typical: float | None
    t_avg: float


@dataclass
class PerftestTable:
    """One run's results. `inspect --json` prints these fields; one that is not shown is None."""

    tool: str | None = None
    bidirectional: bool | None = None
    use_cuda: bool | None = None
    loopback: bool | None = None
    unit: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    rows: list[BandwidthRow | LatencyRow] = field(default_factory=list)

    @property
    def device(self) -> str | None:
        return self.settings.get("Device")

    @property
    def largest_size_rows(self) -> list[BandwidthRow | LatencyRow]:
        size = max(row.bytes for row in self.rows)
        return [row for row in self.rows if row.bytes == size]

    @property
    def gbps_per_direction(self) -> float:
        """The lowest average bandwidth at the largest message size, halved if bidirectional."""
        values = [row.gbps for row in self.largest_size_rows if isinstance(row, BandwidthRow)]
        if not values:
            raise Unknown("the run measured latency, and no bandwidth")
        if self.settings.get("Dual-port") == "ON":
            raise Unknown("the bandwidth is the sum of two ports", "Measure one port at a time.")
        return round(min(values) / (2 if self.bidirectional else 1), 2)


class _TextReportParser:
    def __init__(self) -> None:
        self.tables = [PerftestTable()]
        self.title_count = self.header_count = 0
        self._uses_cuda: bool | None = None
        self._addresses: dict[str, list[str]] = {}
        self._side = ""
        self._is_timed_latency = False

    def parse_line(self, line_number: int, line: str) -> None:
        table = self.tables[-1]
        if _FAILURE.match(line):
            raise Unknown(f"line {line_number}: perftest failed: {line[:200]}")
        if line.startswith(("initializing CUDA", "allocated GPU buffer")):
            self._uses_cuda = True
        elif title := _TITLE.fullmatch(line):
            if table.unit and not table.rows:
                raise Unknown(f"line {line_number}: the previous run has no results")
            self.title_count += 1
            table = self._open_table()
            table.tool, table.bidirectional = _parse_title(title)
            table.use_cuda, self._uses_cuda, self._addresses = self._uses_cuda, None, {}
        elif header := _HEADER.fullmatch(line):
            self.header_count += 1
            table = self._open_table()
            table.unit, self._is_timed_latency = header[2], header[1] == "t_avg"
            if len(self._addresses) == 2:
                table.loopback = self._addresses["local"] == self._addresses["remote"]
            self._addresses = {}
        elif address := _ADDRESS.fullmatch(line):
            self._side = address[1]
            self._addresses[self._side] = [address[2]]
        elif line.startswith("GID:") and self._side in self._addresses:
            self._addresses[self._side].append(line.split()[-1])
        elif table.unit and re.fullmatch(r"\d[\d\s.,]*", line):
            table.rows.append(_parse_row(line_number, line, table.unit, self._is_timed_latency))
        elif not table.rows:
            table.settings.update(_SETTING.findall(line))

    def _open_table(self) -> PerftestTable:
        """Return the table without rows. Interleaved client and server output repeats headings."""
        if self.tables[-1].rows:
            self.tables.append(PerftestTable())
        return self.tables[-1]


def _parse_title(title: re.Match[str]) -> tuple[str, bool]:
    """Return the program's name, and whether the run was bidirectional."""
    suffix = "bw" if title[3].upper() == "BW" else "lat"
    return f"ib_{title[1].lower()}_{suffix}", "bidirectional" in title[2].lower()


def _parse_row(
    line_number: int, line: str, unit: str, is_timed_latency: bool
) -> BandwidthRow | LatencyRow:
    latency_pattern = _TIMED_LATENCY if is_timed_latency else _LATENCY
    match = (latency_pattern if unit == "usec" else _BANDWIDTH).fullmatch(line)
    if match is None:
        raise Unknown(f"line {line_number} is truncated or corrupt: {line[:80]!r}")
    size, values = int(match[1]), [float(value) for value in match.groups()[1:]]
    if unit == "usec":
        return (
            LatencyRow(size, None, None, None, values[0])
            if is_timed_latency
            else LatencyRow(size, *values)
        )
    peak, average, mpps = values
    if not _matches_message_rate(average, unit, size, mpps):
        raise Unknown(
            f"line {line_number}: {average:g} {unit} does not match its size and message rate"
        )
    return BandwidthRow(size, peak, average, mpps, average * _GBPS_PER_UNIT[unit])


def _matches_message_rate(average: float, unit: str, size: int, mpps: float) -> bool:
    gbps = average * _GBPS_PER_UNIT[unit]
    return math.isclose(gbps, size * mpps * 8e-3, rel_tol=0.1, abs_tol=0.02 + size * 8e-9)


class _PerftestJsonTestInfo(BaseModel):
    test: str
    device: str | None = Field(None, alias="Device")
    link_type: str | None = Field(None, alias="Link_type")
    dual_port: str | None = Field(None, alias="Dual_port")
    cuda_device: int | None = None


class _PerftestJsonResults(BaseModel):
    size: int = Field(alias="MsgSize", gt=0, lt=10**12)
    peak: FiniteFloat = Field(0, alias="BW_peak")
    average: FiniteFloat | None = Field(None, alias="BW_average")
    mpps: FiniteFloat | None = Field(None, alias="MsgRate")
    t_min: FiniteFloat | None = None
    t_max: FiniteFloat | None = None
    t_typical: FiniteFloat | None = None
    t_avg: FiniteFloat | None = None


class _PerftestJsonReport(BaseModel):
    test_info: _PerftestJsonTestInfo
    results: _PerftestJsonResults


def _parse_json_report(text: str) -> PerftestTable:
    """Parse one file of --out_json. It has no unit, which follows from MsgSize and MsgRate."""
    report = read_json(text, _PerftestJsonReport, "perftest")
    info, results = report.test_info, report.results
    settings = {"Device": info.device, "Link type": info.link_type, "Dual-port": info.dual_port}
    table = PerftestTable(settings={name: value for name, value in settings.items() if value})
    table.use_cuda = None if info.cuda_device is None else True
    if title := _TITLE.fullmatch(re.sub(r"(?<!^RDMA)_", " ", info.test)):
        table.tool, table.bidirectional = _parse_title(title)
    size, average, mpps = results.size, results.average, results.mpps
    if results.t_avg is not None:
        table.unit = "usec"
        table.rows = [
            LatencyRow(size, results.t_min, results.t_max, results.t_typical, results.t_avg)
        ]
        return table
    if average is None or mpps is None:
        raise Unknown("perftest's JSON has neither t_avg nor BW_average and MsgRate")
    for unit in ("Gb/sec", "MiB/sec"):
        if _matches_message_rate(average, unit, size, mpps):
            table.unit = unit
            table.rows = [
                BandwidthRow(size, results.peak, average, mpps, average * _GBPS_PER_UNIT[unit])
            ]
            return table
    raise Unknown(f"BW_average {average:g} does not match MsgSize {size} and MsgRate {mpps:g}")


def parse_perftest(text: str) -> list[PerftestTable]:
    """Return at least one table, each with at least one row, or raise Unknown."""
    text = strip_formatting(text)
    offsets = [match.start() for match in _JSON_REPORT.finditer(text)]
    preamble = text[: offsets[0]] if offsets else text
    try:
        tables = _parse_text_report(preamble)
    except UnexpectedOutputError:  # Before JSON, such text is a shell prompt or a comment.
        if not offsets:
            raise
        tables = []
    reports = (text[start:end] for start, end in itertools.pairwise([*offsets, len(text)]))
    return tables + list(map(_parse_json_report, reports))


def _parse_text_report(text: str) -> list[PerftestTable]:
    parser = _TextReportParser()
    for line_number, line in enumerate(text.splitlines(), start=1):
        for content in list_nonempty_lines(line):
            parser.parse_line(line_number, content)
    if not (parser.title_count or parser.header_count):
        raise make_format_error("the output of perftest", text)
    if parser.title_count > parser.header_count or not parser.tables[-1].rows:
        raise Unknown("the output of perftest ends before the results")
    return parser.tables
