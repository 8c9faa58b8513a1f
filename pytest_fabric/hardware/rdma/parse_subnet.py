"""Parses one InfiniBand subnet from the output of ibnetdiscover."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.tool_output import list_nonempty_lines, make_format_error

# The rate of one lane, rounded as in sysfs.
LANE_GBPS = {
    "SDR": 2.5,
    "DDR": 5,
    "QDR": 10,
    "FDR10": 10,
    "FDR": 14,
    "EDR": 25,
    "HDR": 50,
    "NDR": 100,
    "XDR": 200,
}
_ID = r'"[SHR]-(?P<guid>[0-9a-f]{16})"'
_ORIGIN = re.compile(r"# Initiated from node ([0-9a-f]{16}) .*")
# A host can set any description, so a quote inside one is not a delimiter.
_DEVICE = re.compile(rf'(?P<kind>Switch|Ca|Rt)\s+\d+ {_ID}\s+# "(?P<description>.*)".*')
_LINK = re.compile(
    rf'\[(?P<port>\d{{1,3}})\][^"]*{_ID}\[(?P<remote_port>\d{{1,3}})\].*"(?P<suffix>[^"]*)'
)
_SPEED = re.compile(r" (\d{1,2})x(\w+)")
_MANAGED_SWITCH_NAME = re.compile(r"MF0;([^:]+):.*")  # As in "MF0;leaf-01:MQM9700/U1".
_RETRY_HINT = "Run again when the fabric is stable."


class PortAddress(NamedTuple):
    guid: str  # The node GUID of the adapter or switch.
    port: int


@dataclass(frozen=True)
class SubnetDevice:
    guid: str
    description: str
    is_switch: bool

    @property
    def name(self) -> str:
        managed = _MANAGED_SWITCH_NAME.fullmatch(self.description)
        return managed[1] if managed else self.description


@dataclass(frozen=True)
class SubnetLink:
    local: PortAddress
    remote: PortAddress
    speed: str  # "4xNDR"

    @property
    def gbps(self) -> float:
        lanes, _, generation = self.speed.partition("x")
        if generation not in LANE_GBPS:
            raise Unknown("ibnetdiscover shows an unknown link speed", "Update infiniband-diags.")
        return int(lanes) * LANE_GBPS[generation]


@dataclass(frozen=True, eq=False)
class InfinibandSubnet:
    devices: dict[str, SubnetDevice]
    links: dict[PortAddress, SubnetLink]  # Each cable has one entry for each endpoint.

    def find_inter_switch_links(self, leaves: Collection[str]) -> list[SubnetLink]:
        """Return the links on the shortest paths between the switches `leaves`, given by GUID."""
        hops = {
            frozenset(hop)
            for leaf in leaves
            for hop in self._iterate_shortest_path_hops(leaf, leaves)
        }
        return [
            link
            for link in self.links.values()
            if link.local < link.remote and frozenset((link.local.guid, link.remote.guid)) in hops
        ]

    def _iterate_shortest_path_hops(
        self, start: str, leaves: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        """Yield the hops of all shortest paths from `start` to `leaves`, using BFS."""
        adjacent, layers, seen = self._adjacent_switches, [{start}], {start}
        while layer := {remote for local in layers[-1] for remote in adjacent[local]} - seen:
            layers.append(layer)
            seen |= layer
        required = set(leaves)
        for outer, inner in zip(layers[:0:-1], layers[-2::-1], strict=True):
            for remote in outer & required:
                required |= (predecessors := adjacent[remote] & inner)
                yield from ((local, remote) for local in predecessors)

    @cached_property
    def _adjacent_switches(self) -> dict[str, set[str]]:
        switches: dict[str, set[str]] = {
            guid: set() for guid, device in self.devices.items() if device.is_switch
        }
        for link in self.links.values():
            if link.local.guid in switches and link.remote.guid in switches:
                switches[link.local.guid].add(link.remote.guid)
        return switches


def parse_subnet(text: str) -> InfinibandSubnet:
    """Parse `text`. Every link is listed from both endpoints, so truncation is detectable."""
    subnet, origin_guid, current_guid = InfinibandSubnet({}, {}), None, None
    for line in list_nonempty_lines(text):
        if origin := _ORIGIN.fullmatch(line):
            origin_guid = origin[1]
        elif device := _DEVICE.fullmatch(line):
            current_guid = device["guid"]
            subnet.devices[current_guid] = SubnetDevice(
                current_guid, device["description"], device["kind"] == "Switch"
            )
        elif current_guid and (link := _LINK.fullmatch(line)):
            local = PortAddress(current_guid, int(link["port"]))
            remote = PortAddress(link["guid"], int(link["remote_port"]))
            speed = _SPEED.search(link["suffix"])
            subnet.links[local] = SubnetLink(local, remote, speed[0].strip() if speed else "")
    if origin_guid is None:
        raise make_format_error("a topology from ibnetdiscover", text)
    pairs = {(link.local, link.remote) for link in subnet.links.values()}
    is_symmetric = pairs and all((remote, local) in pairs for local, remote in pairs)
    if not (is_symmetric and origin_guid in subnet.devices and text.endswith("\n")):
        raise Unknown("the output of ibnetdiscover is truncated or corrupt", _RETRY_HINT)
    return subnet


def require_all_responses(stderr: str) -> None:
    """Raise Unknown if a device did not respond: ibnetdiscover omits it, and still exits with 0."""
    if error_match := re.search(
        r"^.*(timed out|Query remote node.{0,200}failed).*$", stderr, re.MULTILINE
    ):
        raise Unknown(
            f"a device did not respond to ibnetdiscover: {error_match[0][-200:]}", _RETRY_HINT
        )
