"""Parses the output of `scontrol show node`, with or without `--oneliner`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from pytest_fabric.backends.slurm.parse_gres import Gres, parse_gres
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hosts import Host

_IN_SERVICE_STATES = ("IDLE", "MIXED", "ALLOCATED", "COMPLETING")
_OUT_OF_SERVICE_FLAGS = (
    *("DRAIN", "FAIL", "NOT_RESPONDING", "INVALID_REG", "REBOOT_REQUESTED", "REBOOT_ISSUED"),
    *("POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN"),
)


@dataclass(frozen=True)
class SlurmNode:
    name: str
    text: str

    def _get_field(self, key: str) -> str | None:
        """Return the first value of `key`. Free text that could imitate a key comes later."""
        match = re.search(rf"\s{key}=(\S*)(?=\s)", self.text)
        return match[1] if match else None

    def _require_field(self, key: str, pattern: str) -> str:
        value = self._get_field(key)
        if value is None or not re.fullmatch(pattern, value):
            raise Unknown(f"scontrol printed no valid {key} field")
        return value

    @cached_property
    def state(self) -> str:
        return self._require_field("State", r"[A-Z_+*]+")

    @property
    def flags(self) -> list[str]:
        return self.state.replace("*", "+NOT_RESPONDING").split("+")

    @property
    def in_service(self) -> bool:
        return self.flags[0] in _IN_SERVICE_STATES and not set(self.flags) & set(
            _OUT_OF_SERVICE_FLAGS
        )

    @property
    def in_maintenance(self) -> bool:
        return not {"MAINT", "MAINTENANCE"}.isdisjoint(self.flags)

    @property
    def runs_jobs(self) -> bool:
        return self.flags[0] in ("MIXED", "ALLOCATED") and "COMPLETING" not in self.flags

    @property
    def reservation(self) -> str | None:
        """The node's reservation, or None. Older versions of Slurm do not print it."""
        return self._get_field("ReservationName")

    @property
    def state_with_reason(self) -> str:
        """The node's State, followed by its Reason if it has one."""
        reason = re.search(r"\sReason=(.*?)(?: \[[^\s@]{1,100}@[^]]{0,100}\]|$)", self.text, re.M)
        return f"{self.state}: {reason[1].strip()}" if reason else self.state

    @property
    def partitions(self) -> list[str]:
        return (self._get_field("Partitions") or "").split(",")

    @property
    def aliases(self) -> list[str]:
        return [name for key in ("NodeHostName", "NodeAddr") if (name := self._get_field(key))]

    @property
    def cpu_count(self) -> int:
        return int(self._require_field("CPUTot", r"[0-9]{1,9}"))

    @property
    def socket_count(self) -> int:
        return int(self._require_field("Sockets", r"[1-9][0-9]{0,4}"))

    @property
    def memory_mib(self) -> int:
        return int(self._require_field("RealMemory", r"[0-9]{1,12}"))

    @cached_property
    def gres(self) -> Gres:
        return parse_gres(self._require_field("Gres", r"\S{1,4096}"))


def parse_nodes(text: str) -> dict[str, SlurmNode]:
    records = re.findall(r"^NodeName=(\S+)(\s.*?)(?=^NodeName=|\Z)", text, re.M | re.S)
    if not records:
        raise Unknown("scontrol listed no node")
    return {name: SlurmNode(name, rest) for name, rest in records}


def match_hosts(nodes: Mapping[str, SlurmNode], hosts: Iterable[Host]) -> dict[str, SlurmNode]:
    """Return the records of `hosts` by target name, matching aliases, addresses and short names."""
    nodes_by_alias = {alias: node for node in nodes.values() for alias in node.aliases} | dict(
        nodes
    )
    nodes_by_host = {}
    for host in hosts:
        names = (host.name, host.address, host.name.partition(".")[0])
        if node := next((nodes_by_alias[name] for name in names if name in nodes_by_alias), None):
            nodes_by_host[host.name] = node
    return nodes_by_host
