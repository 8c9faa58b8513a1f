"""Renders the fault isolation results of all pools for report.json and as a hostfile."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.units import format_count, format_exact_size
from pytest_fabric.fault_isolation.describe import format_sentence, serialize_cause
from pytest_fabric.workloads.collectives.evaluation import CollectiveResult
from pytest_fabric.workloads.collectives.isolator import FaultIsolator


@dataclass(frozen=True)
class IsolationSummary:
    isolator: FaultIsolator
    usable_nodes: Sequence[str]
    gpus_per_node: int
    usable_node_results: Sequence[CollectiveResult]  # Of exactly `usable_nodes`.

    @property
    def result_entries(self) -> list[dict[str, Any]]:
        """The worst repeat of each measurement of the usable nodes, as JSON."""
        best_first = sorted(
            self.usable_node_results,
            key=lambda result: (bool(result.passed), result.busbw or 0),
            reverse=True,
        )
        result_by_spec = {
            result.spec: result for result in (*self.usable_node_results, *best_first)
        }
        return [
            {
                "nodes": list(result.nodes),
                "held": result.passed,
                "collective": spec.title,
                "bytes": spec.evaluated_size,
                "busbw": result.busbw,
                "floor": next(
                    (
                        threshold.busbw
                        for threshold in spec.thresholds
                        if threshold.size == spec.evaluated_size
                    ),
                    None,
                ),
            }
            for spec, result in result_by_spec.items()
        ]

    def describe_results(self) -> Iterator[str]:
        """Yield a sentence for each run of the usable nodes."""
        nodes, entries = format_count(len(self.usable_nodes), "healthy node"), self.result_entries
        if not entries:
            yield f"{nodes}, not measured together." if self.usable_nodes else "No node passed."
        for entry in entries:
            if entry["busbw"] is None:
                yield f"{nodes} together produced no busbw in {entry['collective']}."
                continue
            threshold_clause = f" (minimum {entry['floor']:g})" if entry["floor"] else ""
            outcome_clause = "" if entry["held"] else ", and do not pass"
            yield (
                f"{nodes} together reach {entry['busbw']:g} GB/s in {entry['collective']} at "
                f"{format_exact_size(entry['bytes'])}{threshold_clause}{outcome_clause}."
            )


def serialize_localisation(pools: Sequence[IsolationSummary]) -> dict[str, Any]:
    round_entries: list[dict[str, Any]] = []
    summary: list[str] = []
    for pool in pools:
        round_entries += pool.isolator.serialize_rounds(
            round_number=1 + sum(entry["batches"] for entry in round_entries)
        )
        summary += [*map(format_sentence, pool.isolator.causes), *pool.describe_results()]
    return {
        "rounds": sum(entry["batches"] for entry in round_entries),
        "summary": summary,
        "steps": round_entries,
        "pairings": [
            coverage.to_json() for pool in pools if (coverage := pool.isolator.cut_coverage)
        ],
        "causes": [serialize_cause(cause) for pool in pools for cause in pool.isolator.causes],
        "good": [run for pool in pools for run in pool.result_entries],
    }


def format_hostfile(
    pools: Sequence[IsolationSummary], address_by_node: Mapping[str, str]
) -> str | None:
    """Return a hostfile of the usable nodes in `address_by_node`, or None if there are none."""
    lines = []
    for pool in pools:
        if nodes := [node for node in pool.usable_nodes if node in address_by_node]:
            lines += [f"# {sentence}" for sentence in pool.describe_results()]
            if failed_nodes := set(pool.usable_nodes) - set(nodes):
                lines.append(f"# Excluded by another failed check: {fold(failed_nodes)}")
            lines += [f"{address_by_node[node]} slots={pool.gpus_per_node}" for node in nodes]
    return "\n".join(lines) + "\n" if lines else None
