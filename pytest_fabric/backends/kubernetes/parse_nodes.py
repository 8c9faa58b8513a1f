"""Parses Kubernetes Node objects."""

from dataclasses import dataclass

from pytest_fabric.backends.kubernetes.parse_objects import (
    ApiObject,
    get_entries,
    get_nested,
    get_text,
    parse_resource_count,
)

CORDON_TAINT = "node.kubernetes.io/unschedulable"


@dataclass(frozen=True)
class Taint:
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{f'={self.value}' if self.value else ''}:{self.effect}"


class KubeNode(ApiObject):
    @property
    def taints(self) -> list[Taint]:
        """The taints that block scheduling, including a cordon whose taint is not yet set."""
        taints = [
            Taint(taint.get_text("key"), get_text(taint, "value"), taint.get_text("effect"))
            for taint in get_entries(self.spec, "taints")
        ]
        if "unschedulable" in self.spec.raw and self.spec.get("unschedulable", bool):
            taints.append(Taint(CORDON_TAINT, "", "NoSchedule"))
        return [taint for taint in dict.fromkeys(taints) if taint.effect != "PreferNoSchedule"]

    @property
    def os(self) -> str:
        return get_nested(self.status, "nodeInfo").get_text("osImage")

    @property
    def devices(self) -> dict[str, int]:
        """The allocatable extended resources. Capacity would include unhealthy devices."""
        resources = self.status.get_section("allocatable")
        counts = {
            name: parse_resource_count(resources, name) for name in resources.raw if "/" in name
        }
        return {name: count for name, count in counts.items() if count}
