"""The child process of `inventory.py`. It prints the address, port and user of each host."""

import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ansible.inventory.helpers import sort_groups

from pytest_fabric.config import nodes
from pytest_fabric.config.inventory_parsers import (
    ADDRESS_KEYS,
    PORT_KEYS,
    USER_KEYS,
    BoundedDataLoader,
    convert_ansible_error,
    parse_inventory,
)
from pytest_fabric.config.text_file import normalize_pasted_text, read_text
from pytest_fabric.core.errors import InputError, suggest_correction
from pytest_fabric.core.hosts import Host

Layer = tuple[Path, Mapping[str, Any]]  # A file and the variables that it defines.


def main() -> None:
    request = json.load(sys.stdin)
    try:
        hosts = _read_hosts(Path(request["path"]), request["group"])
        print(json.dumps({"hosts": [dataclasses.asdict(host) for host in hosts]}))
    except InputError as error:
        print(json.dumps({"error": str(error)}))


def _read_hosts(path: Path, group: str | None) -> tuple[Host, ...]:
    node_list = nodes.NodeList()
    for host in (
        _build_host(member, path)
        for member in _select_group_members(parse_inventory(path), group, path.name)
    ):
        try:
            node_list.add(host)
        except InputError as error:
            raise InputError(f"{_find_location(path, host.name)}: {error}") from None
    return node_list.get_hosts()


def _select_group_members(inventory: Any, group: str | None, file: str) -> list[Any]:
    if not inventory.hosts:
        raise InputError(f"{file} lists no hosts.")
    members = {
        name: set(inventory_group.get_hosts()) for name, inventory_group in inventory.groups.items()
    }
    sizes = {name: len(hosts) for name, hosts in members.items() if hosts}
    choices = ", ".join(f"{name} ({size})" for name, size in sizes.items())
    if group is None:
        if len(set(sizes.values())) > 1:
            raise InputError(f"{file} has groups that differ. Choose one with 'group': {choices}.")
        group = "all"
    if group not in members:
        raise InputError(
            f"{file} has no group {group!r}.{suggest_correction(group, members)} It has {choices}."
        )
    if group not in sizes:
        raise InputError(f"{file}: the group {group!r} has no hosts.")
    return [host for host in inventory.hosts.values() if host in members[group]]


def _build_host(member: Any, path: Path) -> Host:
    name = _validate_value(nodes.validate_address, member.name, path)
    layers = _list_variable_layers(member, path)
    _check_letter_case(layers)
    return Host(
        name=name,
        address=_resolve_variable(layers, ADDRESS_KEYS, nodes.validate_address) or name,
        port=_resolve_variable(layers, PORT_KEYS, nodes.parse_port),
        user=_resolve_variable(layers, USER_KEYS, nodes.validate_user),
    )


def _list_variable_layers(member: Any, path: Path) -> list[Layer]:
    """Return the variables of `member` in Ansible's order of precedence, lowest first."""
    groups = sort_groups(member.get_groups())
    return [
        *((path, group.vars) for group in groups),
        *(
            layer
            for group in groups
            for layer in _load_adjacent_variables(path, "group_vars", group.name)
        ),
        (path, member.vars),
        *_load_adjacent_variables(path, "host_vars", member.name),
    ]


@functools.cache
def _load_adjacent_variables(inventory: Path, directory_name: str, name: str) -> list[Layer]:
    directory = inventory.with_name(directory_name)
    if not directory.is_dir():
        return []
    files = map(Path, BoundedDataLoader().find_vars_files(str(directory), name))
    # Skip vault files: they cannot be decrypted here, and store passwords, not addresses.
    return [
        (file, _load_variables(file))
        for file in files
        if not read_text(file).startswith("$ANSIBLE_V")
    ]


def _load_variables(file: Path) -> Mapping[str, Any]:
    try:
        variables = BoundedDataLoader().load_from_file(str(file)) or {}
    except Exception as error:  # Ansible's loader raises many unrelated exception types.
        raise convert_ansible_error(error, file) from None
    if not isinstance(variables, Mapping):
        raise InputError(f"{file.name}: not a mapping of variables")
    return variables


def _check_letter_case(layers: list[Layer]) -> None:
    """Reject a key such as ANSIBLE_HOST, which Ansible ignores, connecting to another address."""
    for file, variables in layers:
        for key in map(str, variables):
            if key != key.lower() and key.lower() in ADDRESS_KEYS + PORT_KEYS + USER_KEYS:
                raise InputError(f"{_find_location(file, key)}: Write {key} as {key.lower()}.")


def _resolve_variable[T](
    layers: list[Layer], keys: tuple[str, ...], validate: Callable[[str], T]
) -> T | None:
    for key in keys:
        for file, variables in reversed(layers):
            if key in variables:
                return _validate_value(validate, variables[key], file, key)
    return None


def _validate_value[T](validate: Callable[[str], T], value: object, file: Path, key: str = "") -> T:
    is_plain = isinstance(value, str | int) and not isinstance(value, bool)
    text = str(value) if is_plain else ""
    try:
        if not is_plain:
            raise InputError("This needs plain text or a whole number, outside any vault.")
        if re.search(r"\{[{%]", text):
            raise InputError(f"{text!r} is a template, and templates are not evaluated.")
        return validate(text)
    except InputError as error:
        raise InputError(f"{_find_location(file, key, text)}: {key or 'host'}: {error}") from None


def _find_location(file: Path, *tokens: str) -> str:
    patterns = [re.compile(rf"(?<![\w-]){re.escape(token)}(?![\w-])") for token in tokens if token]
    for number, line in enumerate(normalize_pasted_text(read_text(file)).splitlines(), start=1):
        is_comment = line.lstrip().startswith(("#", ";"))
        if not is_comment and all(pattern.search(line) for pattern in patterns):
            return f"{file.name}:{number}"
    return file.name


if __name__ == "__main__":
    main()
