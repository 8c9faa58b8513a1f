"""Parses an nccl-tests log in a single pass."""

import re
from collections.abc import Iterable

from pytest_fabric.workloads.collectives.parse.integrity import BannerSweep
from pytest_fabric.workloads.collectives.parse.lines import parse_launcher_rank
from pytest_fabric.workloads.collectives.parse.model import NcclLog, NcclRun, RankDevice
from pytest_fabric.workloads.collectives.parse.processes import ProcessParser
from pytest_fabric.workloads.collectives.parse.run_builder import RunBuilder
from pytest_fabric.workloads.collectives.parse.table import TableHeader, TableParser

_NUMBER = r"(\d{1,20})"
# No pattern requires the leading "#": web pages strip it, and patched builds print text before it.
_STARTING = re.compile(r"Collective test starting: \S{0,300}?([a-z_]{1,40})_perf")
_BANNER = re.compile(
    rf"nThread \d+ nGpus \d+ minBytes {_NUMBER} maxBytes {_NUMBER} step: {_NUMBER}\((\w+)\)"
)
_RANK = re.compile(
    rf"Rank +{_NUMBER} +(?:Group +{_NUMBER} +)?Pid +{_NUMBER} +on +(\S+) "
    rf"+device +{_NUMBER} +\[([^\]\s]*)\] *(.*)"
)
_ELLIPSIS = re.compile(r"[#\s\[(]*(?:\.{3,}|…)[\])]?")
_REDUCED = re.compile(rf"Reducing maxBytes to {_NUMBER} due")
_OUT_OF_BOUNDS = re.compile(rf"Out of bounds values *: {_NUMBER} (?:OK|FAILED)")
_AVERAGE = re.compile(r"Avg bus bandwidth *: (\d{1,20}(?:\.\d+)?(?:e[+-]\d\d)?)(?!\S)")
_COMMAND = re.compile(r"\b([a-z_]{1,40})_perf(?:_mpi)? +-")
_CRASH = re.compile(
    r"Test (?:(?:NCCL |CUDA |HIP )?failure|timeout)|Invalid number of GPUs|noticed that process"
    r"|exited with non-zero status|Segmentation fault|srun: error: \S+ tasks? |CANCELLED AT"
)
_MAX_QUOTE_LENGTH = 300


def parse_log(lines: Iterable[str]) -> NcclLog:
    """Return the runs and NCCL processes in `lines`, which may include line endings."""
    processes = ProcessParser()
    runs = _RunParser(processes)
    for line in lines:
        if text := processes.parse_line(line):
            runs.parse_line(text, line)
    return NcclLog(runs.build(), processes.build())


class _RunParser:
    """Splits the output of nccl-tests into runs."""

    def __init__(self, processes: ProcessParser) -> None:
        self._processes = processes
        self._finished_runs: list[NcclRun] = []
        self._builder: RunBuilder | None = None
        self._commands: set[str] = set()

    def parse_line(self, text: str, raw_line: str) -> None:
        builder = self._builder
        # A crash message can follow a partially printed row on the same line.
        is_table_line = bool(builder and builder.table and builder.table.parse_line(text))
        if builder and not builder.is_finished and not builder.crash_line and _CRASH.search(text):
            builder.crash_line = " ".join(text.split())[:_MAX_QUOTE_LENGTH]
        if not (is_table_line or self._parse_header(text, raw_line) or self._parse_footer(text)):
            self._parse_comment(text)

    def build(self) -> tuple[NcclRun, ...]:
        return (*self._finished_runs, self._builder.build()) if self._builder else ()

    def _get_builder(self, *, start_new: bool = False) -> RunBuilder:
        if self._builder and not start_new:
            return self._builder
        if self._builder:
            self._finished_runs.append(self._builder.build())
        self._builder = RunBuilder(
            command_collective=min(self._commands) if len(self._commands) == 1 else None
        )
        self._commands.clear()
        return self._builder

    def _parse_header(self, text: str, raw_line: str) -> bool:
        previous = self._builder or RunBuilder()
        if match := _RANK.search(text):
            rank, group, pid, host, device, bus, gpu = match.groups()
            rank_device = RankDevice(
                int(rank), host, int(pid), int(device), bus, gpu, int(group or 0)
            )
            self._get_builder(start_new=previous.is_finished).devices.append(rank_device)
            self._processes.register_process(host, rank_device.pid)
        elif match := _BANNER.search(text):
            builder = self._get_builder(start_new=previous.has_started)
            builder.sweep = BannerSweep(
                int(match[1]), int(match[2]), int(match[3]), match[4] == "factor"
            )
            builder.banner_count += 1
            # In a single MPI job, only rank 0 prints.
            builder.printed_by_other_rank |= bool(parse_launcher_rank(raw_line))
        elif match := _STARTING.search(text):
            self._get_builder(start_new=previous.has_started).named_collective = match[1]
        elif header := TableHeader.parse(text):
            builder = self._get_builder(
                start_new=previous.is_finished or bool(previous.table and previous.banner_count < 2)
            )
            builder.table = builder.table or TableParser(header)
        elif "nccl-tests version" in text:
            self._get_builder(start_new=previous.has_started)
        elif "# Using devices" in text:
            self._get_builder(start_new=previous.is_finished)
        else:
            return False
        return True

    def _parse_footer(self, text: str) -> bool:
        if match := _OUT_OF_BOUNDS.search(text):
            builder = self._get_builder()
            builder.out_of_bounds.append(int(match[1]))
            builder.rows_before_footer = len(builder.table.rows) if builder.table else 0
        elif match := _AVERAGE.search(text):
            self._get_builder().averages.add(float(match[1]))
        elif "Collective test concluded" in text:
            self._get_builder().is_concluded = True
        else:
            return False
        return True

    def _parse_comment(self, text: str) -> None:
        builder = self._builder
        if "_perf" in text:
            self._commands.update(_COMMAND.findall(text))
        elif builder and (match := _REDUCED.search(text)):
            builder.reduced_max_bytes = int(match[1])
        elif builder and not builder.table and _ELLIPSIS.fullmatch(text):
            builder.devices_abridged = True
