"""Diagnoses a failed run with the table of known failures in failures.yaml."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import yaml

from pytest_fabric.workloads.collectives.parse.lines import INFO, strip_prefixes
from pytest_fabric.workloads.collectives.parse.model import NcclProcess
from pytest_fabric.workloads.collectives.parse.processes import ProcessParser

_MAX_LINE_LENGTH = 1000
_LOGGING_HOST = re.compile(
    r"(?<![\w.-])(?:([\w.-]+):\d+:\d+ \[-?\d+\]"  # NCCL
    r"|([\w.-]+): (?:Test |\S+ NCCL WARN )"  # nccl-tests
    r"|srun: error: ([\w.-]+): task"
    r"|\[([\w.-]+):\d+(?::\d+)?\])"  # Open MPI and UCX
)


@dataclass(frozen=True)
class FailureCause:
    """A known failure that occurs in a log. `inspect nccl --json` prints the field names."""

    name: str
    layer: str
    fatal: bool
    launch: bool  # A launch, software or configuration error, not a hardware fault.
    summary: str
    hosts: tuple[str, ...]  # The hosts or addresses that logged the line, or that it names.
    line: str
    next: str
    secondary: bool = False  # A consequence of another failure: `hosts` are not at fault.
    defect: bool = False  # A hardware fault, even if the job completed.

    @property
    def code(self) -> str:
        return self.name.replace("_", "-")


@dataclass(frozen=True, eq=False)
class KnownFailure:
    """An entry of failures.yaml, whose header documents the fields."""

    name: str
    layer: str
    summary: str
    next: str
    when: Sequence[str]
    match: str = ""
    lines: int = 1
    info: bool = False
    shown_by: str | None = None
    fatal: bool = True
    defect: bool = False
    launch: bool = False
    secondary: bool = False


@cache
def load_known_failures() -> tuple[KnownFailure, ...]:
    table = files(__package__).joinpath("failures.yaml").read_bytes()
    return tuple(KnownFailure(**entry) for entry in yaml.safe_load(table))


def diagnose_log(lines: Iterable[str]) -> tuple[FailureCause, ...]:
    """Return the known failures in `lines`: fatal first, then non-fatal, then secondary."""
    processes = ProcessParser()
    scanner = _FailureScanner()
    for line in lines:
        processes.parse_line(line)
        scanner.scan_line(line)
    matches = scanner.finish()
    parsed_processes = processes.build()
    causes = (
        _build_cause(entry, matches[entry], parsed_processes)
        for entry in load_known_failures()
        if entry in matches
    )
    return tuple(cause for cause in causes if cause)


# The first matching line by host; the key is None for lines that name no host.
_LineByHost = dict[str | None, str]


@cache
def _compile_prefilter(*, info: bool) -> re.Pattern[str]:
    texts = [
        text for entry in load_known_failures() if entry.info or not info for text in entry.when
    ]
    return re.compile("|".join(map(re.escape, texts)))


class _FailureScanner:
    """Assigns each line to the first matching entry; buffers lines for multi-line entries."""

    def __init__(self) -> None:
        self._search_any_line = _compile_prefilter(info=False).search
        self._search_info_line = _compile_prefilter(info=True).search
        self._pending: list[tuple[list[KnownFailure], list[str]]] = []
        self._matches: defaultdict[KnownFailure, _LineByHost] = defaultdict(dict)

    def scan_line(self, line: str) -> None:
        _, info, message = line.partition(INFO)
        if self._pending and not info:
            self._extend_pending(normalize_line(line))
        if self._search_info_line(message) if info else self._search_any_line(line):
            text = normalize_line(line)
            entries = [entry for entry in _find_candidate_entries(text) if entry.info or not info]
            if any(entry.lines > 1 for entry in entries):
                self._pending.append((entries, [text]))
            else:
                self._match_entries(entries, [text])

    def finish(self) -> dict[KnownFailure, _LineByHost]:
        for entries, lines in self._pending:
            self._match_entries(entries, lines)
        return self._matches

    def _extend_pending(self, text: str) -> None:
        pending, self._pending = self._pending, []
        for entries, lines in pending:
            lines.append(text)
            if text.startswith("-----") or len(lines) >= max(entry.lines for entry in entries):
                self._match_entries(entries, lines)
            else:
                self._pending.append((entries, lines))

    def _match_entries(self, entries: Sequence[KnownFailure], lines: Sequence[str]) -> None:
        for entry in entries:
            text = " ".join(filter(None, lines[: entry.lines]))
            if match := re.search(entry.match, text):
                quote = text[: max(len(lines[0]), match.end())]
                groups = match.groupdict()
                self._matches[entry].setdefault(
                    groups.get("host") or find_logging_host(lines[0]), quote
                )
                if peer := groups.get("peer"):
                    self._matches[entry].setdefault(peer, quote)
                # A host filter may still reject this entry, so also try the next one.
                if not entry.shown_by:
                    return


def normalize_line(line: str) -> str:
    return " ".join(strip_prefixes(line).split())[:_MAX_LINE_LENGTH]


def _find_candidate_entries(line: str) -> list[KnownFailure]:
    return [entry for entry in load_known_failures() for text in entry.when if text in line]


def find_logging_host(line: str) -> str | None:
    match = _LOGGING_HOST.search(line)
    return match[match.lastindex or 0] if match else None


def _build_cause(
    entry: KnownFailure, matches: _LineByHost, processes: Sequence[NcclProcess]
) -> FailureCause | None:
    if entry.shown_by:
        confirmed_hosts = _HOST_FILTERS[entry.shown_by](processes)
        matches = {host: line for host, line in matches.items() if host in confirmed_hosts}
    if not matches:
        return None
    return FailureCause(
        name=entry.name,
        layer=entry.layer,
        fatal=entry.fatal,
        launch=entry.launch,
        summary=entry.summary,
        hosts=tuple(sorted(host for host in matches if host)),
        line=next(iter(matches.values())),
        next=entry.next,
        secondary=entry.secondary,
        defect=entry.defect,
    )


def _group_networks_by_host(processes: Sequence[NcclProcess]) -> dict[str, frozenset[str]]:
    networks: dict[str, frozenset[str]] = {}
    for process in processes:
        # A single-node run selects a network but does not use it.
        if process.networks and 1 not in (process.nnodes, process.nranks):
            networks[process.host] = networks.get(process.host, frozenset()) | process.networks
    return networks


def _find_mixed_socket_hosts(processes: Sequence[NcclProcess]) -> set[str]:
    networks = _group_networks_by_host(processes)
    socket_hosts = {host for host, names in networks.items() if "Socket" in names}
    return socket_hosts if len(socket_hosts) < len(networks) else set()


def _find_network_outliers(processes: Sequence[NcclProcess]) -> set[str]:
    """Return the hosts whose network differs from the majority's.

    In a tie, the hosts that use NCCL's internal IB transport are the ones that lack the plugin.
    """
    networks = _group_networks_by_host(processes)
    counts = Counter(names for names in networks.values() if "Socket" not in names)
    majority = max(counts, key=lambda names: (counts[names], "IB" not in names), default=None)
    return {host for host, names in networks.items() if names in counts and names != majority}


def _find_inter_node_socket_hosts(processes: Sequence[NcclProcess]) -> set[str]:
    return {
        process.host
        for process in processes
        if "Socket" in process.networks and (process.channels or (process.nnodes or 0) > 1)
    }


def _find_hosts_without_gdr(processes: Sequence[NcclProcess]) -> set[str]:
    return {
        process.host
        for process in processes
        if "Socket" not in process.networks and process.gdr_channels < process.channels
    }


_HOST_FILTERS: dict[str, Callable[[Sequence[NcclProcess]], set[str]]] = {
    "sockets_among_others": _find_mixed_socket_hosts,
    "odd_network": _find_network_outliers,
    "sockets_between_nodes": _find_inter_node_socket_hosts,
    "channels_without_gdr": _find_hosts_without_gdr,
}
