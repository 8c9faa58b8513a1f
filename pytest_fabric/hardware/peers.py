"""Compares a node's values with those of the other nodes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import NotApplicable, Unknown
from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.results import Finding
from pytest_fabric.hardware.node import Node
from pytest_fabric.runner.evaluator import CheckEvaluator

ReadByDevice = Callable[[Node], Mapping[str, str]]  # The key "" denotes the node itself.
_MAX_LISTED_VALUES = 8


class PeerComparator:
    def __init__(
        self, target: Target, get_node: Callable[[str], Node], evaluator: CheckEvaluator
    ) -> None:
        self._target = target
        self._get_node = get_node
        self._evaluator = evaluator
        self._cache: dict[tuple[object, ...], Any] = {}

    def read_values[Value](
        self, names: list[str], read: Callable[[Node], Value]
    ) -> dict[str, Value]:
        """Return `read(node)` by node name, omitting the nodes on which it cannot be read."""
        values = {}
        for name in names:
            try:
                values[name] = read(self._get_node(name))
            except (Unknown, NotApplicable):
                continue  # The check on that node reports the error.
        return values

    def compute_once[Value](self, key: tuple[object, ...], compute: Callable[[], Value]) -> Value:
        """Cache `compute()` by `key`, so that comparing n nodes is O(n) and not O(n^2)."""
        if key not in self._cache:
            self._cache[key] = compute()
        value: Value = self._cache[key]
        return value

    def list_group_nodes(self, node: Node) -> list[str]:
        return self._target.groups[node.group]

    def find_outliers(
        self,
        node: Node,
        check_id: str,
        description: str,
        read: ReadByDevice,
        *,
        attribute: str,
    ) -> Iterator[Finding]:
        """Yield `differs-<attribute>` for each value of `node` that is not its group's mode.

        Nodes on which a prerequisite of `check_id` fails are not counted. A tie is unknown.
        """
        local_values = read(node)

        def count_values() -> list[tuple[str, int]]:
            eligible_nodes = [
                name
                for name in self.list_group_nodes(node)
                if not self._evaluator.list_failed_prerequisites(check_id, name)
            ]
            values = self.read_values(eligible_nodes, read).values()
            return Counter(
                value for node_values in values for value in node_values.values()
            ).most_common()

        if len(self.list_group_nodes(node)) == 1 and len(local_values) < 2:
            raise NotApplicable("the node's group has no other node")
        value_counts = self.compute_once((check_id, description, node.group), count_values)
        if len(value_counts) < 2:
            return
        most_common = [value for value, count in value_counts if count == value_counts[0][1]]
        for device, value in local_values.items():
            if value not in most_common:
                yield Finding(
                    f"{description} differs from the rest of the group",
                    value,
                    most_common[0],
                    "the other nodes",
                    "Align it with the other nodes, or put the node in a separate group.",
                    device or None,
                    code=f"differs-{attribute}",
                )
            elif len(most_common) > 1:
                yield Finding(
                    f"{description} varies within the group, with no majority",
                    " and ".join(sorted(most_common)[:_MAX_LISTED_VALUES]),
                    "one value throughout the group",
                    "the other nodes",
                    "Make the nodes identical, or set the expected value in the target.",
                    device or None,
                    severity="unknown",
                    code=f"differs-{attribute}",
                )

    def find_duplicates(
        self, node: Node, description: str, read: ReadByDevice, *, attribute: str
    ) -> Iterator[Finding]:
        """Yield `duplicate-<attribute>` for each identifier that a preceding node also has."""
        if self._target.settings.shared_hardware:
            raise NotApplicable("the target sets shared_hardware")

        def index_nodes() -> dict[str, list[str]]:
            nodes_by_value = defaultdict(list)
            for name, values in self.read_values(list(self._target.nodes), read).items():
                for value in set(values.values()):
                    nodes_by_value[value].append(name)
            return nodes_by_value

        nodes_by_value = self.compute_once((description,), index_nodes)
        for device, value in read(node).items():
            if nodes_by_value[value][0] != node.name:
                yield Finding(
                    f"duplicate {description}: another node has the same value",
                    f"{value}, as on {fold(nodes_by_value[value][:1])}",
                    "a unique value",
                    "the other nodes",
                    "Check whether two names resolve to one machine, or a VM was cloned.",
                    device or None,
                    code=f"duplicate-{attribute}",
                )
