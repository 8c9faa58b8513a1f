"""Expands host expressions, and validates node names, addresses, ports and users."""

import ipaddress
import re
from collections.abc import Sequence

from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hostlist import expand
from pytest_fabric.core.hosts import Host

MAX_NODES = 16384
# With ranges, a short file can repeat its nodes many times.
MAX_ENTRIES = 8 * MAX_NODES

_NAME = re.compile(r"(?![0-9]+$)[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,252}")
_ADDRESS_AND_PORT = re.compile(r"(?:\[(?P<ipv6>.*)\]|(?P<name>[^:]*))(?::(?P<port>.*))?")


class EntryCounter:
    """Counts the names of one file or key, including repeats and those that `!` excludes."""

    def __init__(self) -> None:
        self._total = 0

    def count(self, increment: int = 1) -> None:
        self._total += increment
        if self._total > MAX_ENTRIES:
            raise InputError(f"There are more than {MAX_ENTRIES} entries in all, the limit.")


class NodeList:
    """An ordered list of hosts that rejects duplicate names and endpoints."""

    def __init__(self, entry_counter: EntryCounter | None = None) -> None:
        self._entry_counter = entry_counter or EntryCounter()
        self._by_name: dict[str, Host] = {}
        self._by_endpoint: dict[tuple[str, int], Host] = {}

    def add(self, host: Host) -> None:
        if host.name.lower() in self._by_name:
            raise InputError(f"{host.name} is listed twice.")
        address, port = host_endpoint = get_endpoint(host)
        if first := self._by_endpoint.get(host_endpoint):
            raise InputError(f"{first.name} and {host.name} are both {address}, port {port}.")
        self._by_name[host.name.lower()] = self._by_endpoint[host_endpoint] = host
        check_node_count(len(self._by_name))

    def add_expression(self, expression: str, *, is_list_item: bool) -> None:
        if is_list_item and re.search(r"[^\s,]\s+[^\s,]", expression):
            raise InputError(f"{expression!r} is not a host name: it contains a space.")
        names = expand(expression, MAX_NODES, self._entry_counter.count)
        if not names:
            raise InputError(f"{expression!r} names no node.")
        for name in names:
            self.add(_parse_host(name))

    def get_hosts(self) -> tuple[Host, ...]:
        if not self._by_name:
            raise InputError("The list of nodes is empty.")
        return tuple(self._by_name.values())


def parse_host_expressions(
    expressions: Sequence[str], entry_counter: EntryCounter | None = None
) -> tuple[Host, ...]:
    """Expand expressions such as `gpu[01-16]` and `ubuntu@127.0.0.1:[2201-2202]`."""
    node_list = NodeList(entry_counter)
    for expression in expressions:
        node_list.add_expression(expression, is_list_item=len(expressions) > 1)
    return node_list.get_hosts()


def validate_address(text: str) -> str:
    if not (_NAME.fullmatch(text) or normalize_ipv6(text)):
        raise InputError(
            f"{text!r} is not a host name or an IP address. A name has letters, digits, "
            "'.', '_' and '-', does not begin with '-' and is not just a number."
        )
    if re.fullmatch("[0-9.]+", text):
        try:
            ipaddress.IPv4Address(text)  # The resolver parses 10.0.0.010 as 10.0.0.8.
        except ValueError as error:
            raise InputError(f"{text!r} is not an IP address: {error}.") from None
    return text


def parse_port(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise InputError(f"{text!r} is not a port from 1 to 65535.")
    return int(text)


def validate_user(text: str) -> str:
    if not _USER.fullmatch(text):
        raise InputError(f"{text!r} is not a user name.")
    return text


def _parse_host(text: str) -> Host:
    user, at, name = text.rpartition("@")
    match = _ADDRESS_AND_PORT.fullmatch(name)
    if match is None or normalize_ipv6(name):
        address, port = name, None
    else:
        address, port = match["ipv6"] or match["name"], match["port"]
    return Host(
        name=name,
        address=validate_address(address),
        port=None if port is None else parse_port(port),
        user=validate_user(user) if at else None,
    )


def normalize_ipv6(text: str) -> str | None:
    """Return the canonical form of the IPv6 address `text`, or None if it is not one."""
    if not re.fullmatch(r"[0-9A-Fa-f.]*:[0-9A-Fa-f:.]+(%[A-Za-z0-9_.-]+)?", text):
        return None
    try:
        return str(ipaddress.IPv6Address(text))
    except ValueError:
        return None


def get_endpoint(host: Host) -> tuple[str, int]:
    return normalize_ipv6(host.address) or host.address.lower().rstrip("."), host.port or 22


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise InputError(f"There are more than {MAX_NODES} nodes, the limit.")
