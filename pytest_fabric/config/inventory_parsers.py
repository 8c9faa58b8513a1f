"""Wraps Ansible's INI and YAML inventory parsers to reject input that they would ignore."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from ansible.inventory.data import InventoryData
from ansible.parsing.dataloader import DataLoader
from ansible.plugins.loader import inventory_loader

from pytest_fabric.config.nodes import MAX_NODES, EntryCounter
from pytest_fabric.config.text_file import normalize_pasted_text, read_text
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hostlist import check_length

# In each tuple, the first key takes precedence, as in Ansible's ssh connection.
ADDRESS_KEYS = ("ansible_ssh_host", "ansible_host")
PORT_KEYS = ("ansible_ssh_port", "ansible_port")
USER_KEYS = ("ansible_ssh_user", "ansible_user")

_MAX_VALUES = 1_000_000
_MAX_DEPTH = 64
_MAX_LINE = 1 << 16
_YAML_START = re.compile(r"---|%YAML|\{|[^\s\[]+:(\s|$)")
_RANGE = re.compile(r"\[(?:([0-9]*):([0-9]+)|[A-Za-z]:[A-Za-z])(?::[0-9]+)?\]")


def parse_inventory(path: Path) -> Any:
    """Return Ansible's InventoryData for `path`, using no plugin except `ini` and `yaml`."""
    lines = normalize_pasted_text(read_text(path)).splitlines()
    if lines and lines[0].startswith("#!"):
        raise InputError(
            f"{path.name} is a script, and scripts are not run. "
            "Save the output of 'ansible-inventory --list --yaml' and name that file."
        )
    inventory = _StrictInventory()
    cursor = _LineCursor(lines)
    try:
        _create_parser(path, cursor).parse(inventory, BoundedDataLoader(), str(path))
        inventory.reconcile_inventory()
    except Exception as error:  # The parsers also raise ValueError, RecursionError and others.
        raise convert_ansible_error(error, path, cursor.line_number) from None
    return inventory


def convert_ansible_error(error: BaseException, path: Path, line: int | None = None) -> InputError:
    """Convert the root cause of `error` to one line that starts with its file and line."""
    while not hasattr(error, "problem_mark") and (cause := error.__cause__ or error.__context__):
        error = cause
    mark = getattr(error, "problem_mark", None)
    line = mark.line + 1 if mark else line
    reason = str(getattr(error, "problem", None) or error).partition("\n")[0][:300]
    return InputError(f"{path.name}:{line}: {reason}" if line else f"{path.name}: {reason}")


class BoundedDataLoader(DataLoader):  # type: ignore[misc]
    def load_from_file(self, file_name: str, **options: object) -> Any:
        text = normalize_pasted_text(read_text(Path(file_name)))
        _check_expansion_limits(text)
        return self.load(text, file_name)


def _check_expansion_limits(text: str) -> None:
    """Reject `text` if expanding its YAML aliases would exceed the size or depth limit."""
    sizes: dict[str | None, int] = {}  # By anchor.
    open_collections: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MAX_VALUES or len(open_collections) > _MAX_DEPTH:
            problem = f"more than {_MAX_VALUES} values or {_MAX_DEPTH} levels, the limit"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(Any, event.start_mark))


class _LineCursor:
    """Iterates over the lines of a file, and records the INI parser's current line number."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.line_number: int | None = None

    def __iter__(self) -> Iterator[str]:
        section: set[str] = set()
        for number, line in enumerate(self.lines, start=1):
            self.line_number = number
            if len(line) > _MAX_LINE:  # Ansible's parse time is quadratic in the length.
                raise InputError(f"a line of more than {_MAX_LINE} characters, the limit")
            normalized_line = " ".join(line.partition("#")[0].split())
            if re.fullmatch(r"\[[^\]]*\]", normalized_line):
                section.clear()
            elif normalized_line in section and normalized_line[:1] not in ("", ";"):
                # Ansible ignores the duplicate, which was probably meant for another host.
                raise InputError(f"{normalized_line.split()[0]} is listed twice.")
            section.add(normalized_line)
            yield line
        self.line_number = None


class _StrictInventory(InventoryData):  # type: ignore[misc]
    def __init__(self) -> None:
        self._entry_counter = EntryCounter()
        super().__init__()

    def add_group(self, group: str) -> Any:
        self._entry_counter.count()
        return super().add_group(group)

    def add_host(self, host: str, group: str | None = None, port: int | None = None) -> Any:
        self._entry_counter.count()
        if port is not None and host in self.hosts:
            self.set_variable(host, "ansible_port", port)
        return super().add_host(host, group, port)

    def set_variable(self, entity: str, varname: str, value: Any) -> None:
        # Ansible keeps one of the two values, which would drop a node.
        host_variables = self.hosts[entity].vars if entity in self.hosts else {}
        if (
            varname in ADDRESS_KEYS + PORT_KEYS
            and varname in host_variables
            and str(host_variables[varname]) != str(value)
        ):
            raise InputError(
                f"{entity} has two values of {varname}, {host_variables[varname]} and {value}. "
                "Give each machine a name of its own."
            )
        super().set_variable(entity, varname, value)


class _RaisingDisplay:
    """Raises on warnings, because the YAML parser only warns when it skips part of the file."""

    def warning(self, message: str) -> None:
        raise InputError(message.replace("Skipping", "Ansible would skip", 1))

    def vvv(self, message: str) -> None:
        pass


def _create_parser(path: Path, cursor: _LineCursor) -> Any:
    parser = inventory_loader.get("yaml" if _is_yaml(path, cursor.lines) else "ini")
    parser.display = _RaisingDisplay()
    expand = parser._expand_hostpattern
    parser._expand_hostpattern = lambda pattern: expand(_validate_host_pattern(pattern))
    if parser.NAME == "ini":
        # `cursor` yields lines without a byte order mark, and locates errors.
        parse_lines = parser._parse
        parser._parse = lambda *arguments: parse_lines(*arguments[:-1], cursor)
    return parser


def _is_yaml(path: Path, lines: list[str]) -> bool:
    first = next((line for line in map(str.strip, lines) if line and line[0] not in "#;"), "")
    return path.suffix.lower() in (".yml", ".yaml", ".json") or bool(_YAML_START.match(first))


def _validate_host_pattern(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise InputError(f"The host {pattern} is not text. Put it in quotes.")
    check_length(len(pattern), pattern)
    sizes = [
        int(last) - int(first or 0) + 1 if last else 26 for first, last in _RANGE.findall(pattern)
    ]
    if any(size < 1 for size in sizes):
        raise InputError(f"A range in {pattern!r} runs backwards.")
    if math.prod(sizes) > MAX_NODES:
        raise InputError(f"{pattern!r} expands to more than {MAX_NODES} hosts, the limit.")
    if re.search(r"\[(?![0-9A-Fa-f:.]+\]:)", _RANGE.sub("0", pattern)):
        raise InputError(f"{pattern!r} has no range in Ansible's syntax, such as gpu[01:16].")
    return pattern
