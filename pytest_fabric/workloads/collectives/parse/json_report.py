"""Convert the file that nccl-tests writes with -J to its text log, so one reader validates both."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from pydantic import AliasChoices, BaseModel, Field

from pytest_fabric.core.tool_output import read_json
from pytest_fabric.workloads.collectives.builtin_response import TABLE_HEADER

_REPORT_START = re.compile(r'^[ \t]*\{[^{}]*?"(?:start_time|args)"\s*:', re.MULTILINE)


class _JsonDevice(BaseModel):
    rank: int
    group: int = 0
    pid: int
    hostname: str
    device: int
    device_hex: str
    device_info: str


class _JsonConfig(BaseModel):
    devices: list[_JsonDevice] = []


class _JsonMeasurement(BaseModel):
    time: float | None = None
    cpu_time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _JsonResult(BaseModel):
    size: int
    count: int
    type: str
    redop: str
    root: int
    out_of_place: _JsonMeasurement | None = None
    in_place: _JsonMeasurement | None = None


class _JsonOutOfBounds(BaseModel):
    count: int


class _JsonAverage(BaseModel):
    bandwidth: float


class _NcclJsonReport(BaseModel):
    """A run that exits early leaves out the sections that it did not reach."""

    args: list[str]
    env: list[str] = []
    config: _JsonConfig = _JsonConfig()
    results: list[_JsonResult] = []
    out_of_bounds: _JsonOutOfBounds | None = None
    average: _JsonAverage | None = Field(
        None,  # Early releases misspell the key.
        validation_alias=AliasChoices("average_bus_bandwidth", "average_bus_bandwidith"),
    )
    errors: list[str] = []


def is_json_report(file_head: str) -> bool:
    """Text may precede the JSON. If that text is the program's log, read the log."""
    return _REPORT_START.search(file_head) is not None and "nThread" not in file_head


def convert_json_report(text: str) -> list[str]:
    """Return the lines of the equivalent log. Raise Unknown for damaged JSON."""
    report = read_json(text, _NcclJsonReport, "nccl-tests")
    lines = [*_format_header(report), *_format_table(report), *_format_nccl_messages(report)]
    return [" ".join(line.splitlines()) + "\n" for line in lines]


def _format_header(report: _NcclJsonReport) -> Iterator[str]:
    """Omit the size banner: the JSON does not record that maxBytes was reduced to fit the GPU."""
    if report.args:
        yield f"# Collective test starting: {PurePosixPath(report.args[0]).name}"
    yield "# Using devices"
    for device in report.config.devices:
        yield (
            f"#  Rank {device.rank} Group {device.group} Pid {device.pid} on {device.hostname} "
            f"device {device.device} [{device.device_hex}] {device.device_info}"
        )


def _format_table(report: _NcclJsonReport) -> Iterator[str]:
    has_cpu_time = any(row.in_place and row.in_place.time is None for row in report.results)
    for line in TABLE_HEADER if report.results else ():
        yield line.replace(" time", " cputime") if has_cpu_time else line
    for row in report.results:
        cells = [f"{row.size} {row.count} {row.type} {row.redop} {row.root}"]
        for measurement in filter(None, (row.out_of_place, row.in_place)):
            time_us = measurement.time or measurement.cpu_time or 0
            wrong_count = "N/A" if measurement.nwrong is None else f"{measurement.nwrong:.0f}"
            cells += [f"{time_us:.2f} {measurement.alg_bw:.2f} {measurement.bus_bw:.2f}"]
            cells += [wrong_count]
        yield " ".join(cells)
    if report.out_of_bounds:
        count = report.out_of_bounds.count
        yield f"# Out of bounds values : {count} {'FAILED' if count else 'OK'}"
    if report.average:
        yield f"# Avg bus bandwidth : {report.average.bandwidth:f}"


def _format_nccl_messages(report: _NcclJsonReport) -> Iterator[str]:
    """The environment and NCCL's last error are those of rank 0, which writes the file."""
    prefix = "".join(
        f"{device.hostname}:{device.pid}:{device.pid} [0] " for device in report.config.devices[:1]
    )
    for name, _, value in (variable.partition("=") for variable in report.env):
        if name.startswith("NCCL_"):
            yield f"{prefix}NCCL INFO {name} set by environment to {value}"
    yield from (f"{prefix}NCCL WARN {error}" for error in report.errors if error)
