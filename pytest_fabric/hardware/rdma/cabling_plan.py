"""Reads a cabling plan: a CSV file with one cable per row."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_fabric.config.text_file import normalize_pasted_text, read_text
from pytest_fabric.core.errors import InputError

_MAX_HEADER_ROW = 20  # A title and notes may precede the header.
_FROM, _TO = "(from|source|src|local|a)", "(to|destination|dest|dst|remote|peer|b)"
_DEVICE = "(device|node|host|switch)"
# A heading is matched in lower case, with everything but its letters removed.
_HEADING_PATTERNS = {
    "from": f"{_FROM}{_DEVICE}?(name)?|{_DEVICE}a|(node|host|server)(name)?",
    "from port": f"({_FROM}|node|host|server)?port|porta|hca",
    "to": f"{_TO}{_DEVICE}?(name)?|{_DEVICE}b|(switch|leaf)(name)?",
    "to port": f"({_TO}|switch|leaf)port|portb",
}
_GUID = re.compile(r"(?:0x|s-)?([0-9a-f]{16})")


@dataclass(frozen=True)
class CableEndpoint:
    device: str  # A node or a switch, as `normalize_device_name` returns it.
    port: str  # "mlx5_1:1" on a node, "17" on a switch.
    display_name: str = field(default="", compare=False)

    @property
    def is_switch_port(self) -> bool:
        return self.port.isdigit()

    def __str__(self) -> str:
        return f"{self.display_name} {'port ' * self.is_switch_port}{self.port}"


@dataclass(frozen=True)
class PlannedCable:
    remote: CableEndpoint
    source: str


CablingPlan = dict[CableEndpoint, PlannedCable]  # Each cable has one entry for each endpoint.


def normalize_device_name(name: str) -> str:
    """Return the canonical form of a device name or a GUID."""
    name = " ".join(name.lower().split())
    guid = _GUID.fullmatch(name.replace(":", ""))
    return guid[1] if guid else name


def create_node_endpoint(node: str, port: str) -> CableEndpoint:
    return CableEndpoint(normalize_device_name(node), port.lower(), node)


def read_cabling_plan(path: Path) -> CablingPlan:
    plan: CablingPlan = {}
    # Fixed-width exports pad their fields with NUL.
    text = normalize_pasted_text(read_text(path)).replace("\0", "")
    for source, (local, local_port, remote, remote_port) in _iterate_cables(path.name, text):
        first = _parse_endpoint(source, local, local_port)
        second = _parse_endpoint(source, remote, remote_port)
        if first == second or not (first.is_switch_port or second.is_switch_port):
            raise InputError(f"{source}: a cable must connect a switch port to a different port")
        for endpoint, peer in ((first, second), (second, first)):
            previous = plan.setdefault(endpoint, PlannedCable(peer, source))
            if previous.remote != peer:
                raise InputError(
                    f"{source}: {endpoint} is already connected to {previous.remote} "
                    f"({previous.source})"
                )
    if not plan:
        raise InputError(f"{path.name}: the plan lists no cable")
    return plan


def _parse_endpoint(source: str, device: str, port: str) -> CableEndpoint:
    if not (device and port):
        raise InputError(f"{source}: each endpoint of a cable needs a device and a port")
    if number := re.fullmatch(r"0*([1-9][0-9]{0,2})(\.0+)?", port):
        return CableEndpoint(normalize_device_name(device), number[1], device)
    if re.fullmatch(r"[A-Za-z][\w.-]*(:[1-9][0-9]*)?", port):
        return create_node_endpoint(device, port if ":" in port else f"{port}:1")
    raise InputError(
        f"{source}: {port!r} is neither a switch's port number as ibnetdiscover gives it, "
        "such as 17, nor an adapter such as mlx5_1"
    )


def _iterate_cables(name: str, text: str) -> Iterator[tuple[str, list[str]]]:
    for delimiter in ",;\t":
        rows = _iterate_rows(name, text, delimiter)
        for _, (source, header) in zip(range(_MAX_HEADER_ROW), rows, strict=False):
            if columns := _find_columns(source, header):
                return (
                    (source, [row[index] if index < len(row) else "" for index in columns])
                    for source, row in rows
                    if row != header
                )
    raise InputError(
        f"{name}: no header with the columns {', '.join(map(repr, _HEADING_PATTERNS))}"
    )


def _iterate_rows(name: str, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    try:
        for row in reader:
            source, first_line = f"{name}:{first_line}", reader.line_num + 1
            # A cell may span lines, but a continuation with several delimiters is another row.
            if any(line.count(delimiter) > 2 for cell in row for line in cell.splitlines()[1:]):
                raise InputError(f"{source}: a quote is not closed, so its cell spans later rows")
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("#"):
                yield source, cells
    except csv.Error as error:
        raise InputError(f"{name}:{reader.line_num}: {error}") from None


def _find_columns(source: str, header: list[str]) -> list[int] | None:
    normalized_headings = [re.sub("[^a-z]", "", cell.lower()) for cell in header]
    columns_by_name = {
        name: [
            index
            for index, heading in enumerate(normalized_headings)
            if re.fullmatch(pattern, heading)
        ]
        for name, pattern in _HEADING_PATTERNS.items()
    }
    if not all(columns_by_name.values()):
        return None
    for name, columns in columns_by_name.items():
        if len(columns) > 1:
            candidates = " and ".join(repr(header[index]) for index in columns[:2])
            raise InputError(
                f"{source}: both {candidates} could be the column '{name}'. Rename one."
            )
    return [columns[0] for columns in columns_by_name.values()]
