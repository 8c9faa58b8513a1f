"""Plans pairs on one rail, so that a port fails only if it is slow with two healthy partners."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from pytest_fabric.fault_isolation.layout import NodePair

MIN_HEALTHY_PARTNERS = 2


class CrossCheckPlanner:
    """Tracks the pair results of one rail, and selects the pairs to measure next."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self._nodes = nodes
        self.healthy_nodes: set[str] = set()
        # A pair is removed when it passes.
        self.failure_counts: dict[NodePair, int] = {}
        self._partners: dict[str, set[str]] = defaultdict(set)
        self._slow_partners: dict[str, set[str]] = defaultdict(set)

    def record_results(self, passed_by_pair: Mapping[NodePair, bool | None]) -> None:
        """Record whether each pair passed. None means no value, which implicates neither node."""
        for pair, passed in passed_by_pair.items():
            for node, partner in (pair, pair[::-1]):
                self._partners[node].add(partner)
            if passed:
                self.healthy_nodes.update(pair)
                self.failure_counts.pop(pair, None)
            else:
                self.failure_counts[pair] = self.failure_counts.get(pair, 0) + 1
            if passed is False:
                self._slow_partners[pair[0]].add(pair[1])
                self._slow_partners[pair[1]].add(pair[0])

    def is_faulty(self, node: str) -> bool:
        return (
            node not in self.healthy_nodes
            and len(self.healthy_nodes & self._slow_partners[node]) >= MIN_HEALTHY_PARTNERS
        )

    def plan_next_pairs(self) -> list[NodePair]:
        """Return disjoint pairs to measure; empty if no measurement would add information."""
        suspects = [
            node
            for node in self._nodes
            if node not in self.healthy_nodes
            and len(self.healthy_nodes & self._partners[node]) < MIN_HEALTHY_PARTNERS
        ]
        free_nodes = [node for node in self._nodes if node in self.healthy_nodes]
        pairs, unpaired_nodes = [], []
        for node in suspects:
            if partner := next(
                (candidate for candidate in free_nodes if candidate not in self._partners[node]),
                None,
            ):
                free_nodes.remove(partner)
                pairs.append((node, partner))
            elif len(self._partners[node]) < MIN_HEALTHY_PARTNERS:
                unpaired_nodes.append(node)
        pairs += self._pair_suspects(
            unpaired_nodes, suspects, {other for pair in pairs for other in pair}
        )
        paired_nodes = {node for pair in pairs for node in pair}
        # Repeat a pair once, since concurrent pairs may have contended for a route.
        for pair in self.list_unexplained_pairs():
            if (
                self.failure_counts[pair] == 1
                and paired_nodes.isdisjoint(pair)
                and self._can_repeat(pair)
            ):
                pairs.append(pair)
                paired_nodes.update(pair)
        return pairs

    def list_unexplained_pairs(self) -> list[NodePair]:
        return [pair for pair in self.failure_counts if not any(map(self.is_faulty, pair))]

    def _can_repeat(self, pair: NodePair) -> bool:
        return self.healthy_nodes.issuperset(pair) or len(self._nodes) == 2

    def _pair_suspects(
        self, unpaired_nodes: Sequence[str], suspects: Sequence[str], paired_nodes: set[str]
    ) -> list[NodePair]:
        pairs = []
        for node in unpaired_nodes:
            candidates = (
                other for other in suspects if other != node and other not in paired_nodes
            )
            partner = next(
                (other for other in candidates if other not in self._partners[node]), None
            )
            if partner and node not in paired_nodes:
                pairs.append((node, partner))
                paired_nodes |= {node, partner}
        return pairs
