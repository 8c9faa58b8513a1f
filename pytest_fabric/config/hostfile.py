"""Reads node lists from MPI hostfiles and the node files of Slurm and PBS."""

import re
from pathlib import Path

from pytest_fabric.config.nodes import (
    EntryCounter,
    check_node_count,
    get_endpoint,
    normalize_ipv6,
    parse_host_expressions,
    parse_port,
    validate_user,
)
from pytest_fabric.config.text_file import normalize_pasted_text, read_text
from pytest_fabric.core.errors import InputError, suggest_correction
from pytest_fabric.core.hosts import Host

# The hostfile keys of Open MPI and MPICH. Only the user and the port are used.
_USER_KEYS = ("user", "username", "user_name")
_KEYS = ("port", *_USER_KEYS, "slots", "max_slots", "slots_max", "count", "cpu", "ifhn", "binding")
# In "host:N", N is a process count for MPICH and a port for other tools.
_PROCESS_COUNT_RANGE = range(1, 17)
_PORT_RANGE = range(1024, 65536)


def read_hostfile(path: Path) -> tuple[Host, ...]:
    """Return the hosts in `path`. If every host is repeated (once per slot), each counts once."""
    hosts: dict[tuple[str, int], Host] = {}
    repeats: dict[tuple[str, int], str] = {}
    entry_counter = EntryCounter()
    for line_number, raw in enumerate(normalize_pasted_text(read_text(path)).splitlines(), start=1):
        line = re.split("#|//", raw)[0].strip()
        try:
            line_hosts, has_slots = _parse_line(line, entry_counter) if line else ((), False)
            for host in line_hosts:
                if first := hosts.get(host_endpoint := get_endpoint(host)):
                    if has_slots or first.user != host.user:
                        cause = "its slots" if has_slots else "different users"
                        raise InputError(f"{host.name} is listed twice, with {cause}.")
                    repeats.setdefault(host_endpoint, f"{path.name}:{line_number}: {host.name}")
                hosts.setdefault(host_endpoint, host)
            check_node_count(len(hosts))
        except InputError as error:
            raise InputError(f"{path.name}:{line_number}: {error}") from None
    if not hosts:
        raise InputError(f"{path.name} lists no hosts.")
    if 0 < len(repeats) < len(hosts):  # Probably a line that was copied and not edited.
        raise InputError(
            f"{next(iter(repeats.values()))} is listed twice, and others only once. "
            "If no node is missing, remove the repeats, as `sort -u` does."
        )
    return tuple(hosts.values())


def _parse_line(line: str, entry_counter: EntryCounter) -> tuple[list[Host], bool]:
    """Return the hosts on `line`, and whether it has a `slots` setting."""
    expression, *tokens = re.sub(r"\s?=\s?", "=", " ".join(line.split())).split()
    settings = dict(map(_parse_setting, tokens))
    hosts = [
        _apply_settings(host, settings)
        for host in parse_host_expressions([expression], entry_counter)
    ]
    return hosts, "slots" in settings


def _parse_setting(token: str) -> tuple[str, str]:
    key, _, value = token.partition("=")
    key = key.lower().replace("-", "_")
    if not value:
        raise InputError(f"{token!r} is not a setting such as slots=8. Write one host a line.")
    if key not in _KEYS:
        raise InputError(f"{key!r} is not a hostfile setting.{suggest_correction(key, _KEYS)}")
    if key == "slots" and not value.isdecimal():
        raise InputError(f"{value!r} is not a number of slots.")
    return "user" if key in _USER_KEYS else key, value


def _apply_settings(host: Host, settings: dict[str, str]) -> Host:
    name, port = host.name, host.port
    if port is not None and _is_process_count(host, settings):
        name, port = host.address, None
    if "port" in settings:
        if port is not None:
            raise InputError(f"{name} has a port already; remove port={settings['port']}.")
        port = parse_port(settings["port"])
        name = f"[{host.address}]:{port}" if normalize_ipv6(host.address) else f"{name}:{port}"
    user = validate_user(settings["user"]) if "user" in settings else host.user
    return Host(name, host.address, port, user)


def _is_process_count(host: Host, settings: dict[str, str]) -> bool:
    if "slots" in settings or host.port in _PORT_RANGE:
        return False
    if host.port in _PROCESS_COUNT_RANGE:
        return True
    raise InputError(
        f"In {host.name}, {host.port} could be a port or a number of processes. "
        f"Write '{host.address} port={host.port}' or '{host.address} slots={host.port}'."
    )
