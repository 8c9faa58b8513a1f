"""Formats the two parts of the verdict line: the reason for the verdict, and the counts."""

from collections.abc import Iterable, Sequence

from pytest_fabric.core.requirements import RequirementResult
from pytest_fabric.core.results import Result
from pytest_fabric.core.units import format_count
from pytest_fabric.core.verdict import Verdict
from pytest_fabric.reporting.text import FindingGroup

_MAX_NAMES = 2


def format_reason(
    verdict: Verdict, results: Sequence[Result], requirements: Sequence[RequirementResult]
) -> str:
    """Return why the cluster was not accepted, or "" if it was."""
    if verdict.word == "accepted":
        return ""
    if verdict.word == "partial":
        return "only a part of the target was evaluated"
    excluded_nodes = set(verdict.excluded)
    counted = [result for result in results if result.node not in excluded_nodes]
    if verdict.word == "rejected":
        return f"{_join_names((r.check for r in counted if r.outcome == 'failed'), 'check')} failed"
    if unknown := [result for result in counted if result.outcome == "unknown"]:
        root_causes = [result for result in unknown if not result.blocked_by] or unknown
        return f"{_join_names((r.check for r in root_causes), 'check')} could not be evaluated"
    if all(result.outcome == "not-applicable" for result in results):
        return "no check was evaluated"
    if keys := [r.requirement.key for r in requirements if r.status == "unmeasured"]:
        return f"no measurement of {_join_names(keys, 'requirement')}"
    return "the run ended with an error"


def _join_names(names: Iterable[str], noun: str) -> str:
    """Join the distinct `names`, and replace those past `_MAX_NAMES` by their count.

    >>> _join_names(["a", "b", "a", "c"], "check")
    'a, b and 1 more check'
    """
    distinct = list(dict.fromkeys(names))
    if omitted := distinct[_MAX_NAMES:]:
        return (
            f"{', '.join(distinct[:_MAX_NAMES])} and {format_count(len(omitted), f'more {noun}')}"
        )
    return " and ".join(distinct)


def format_counts(verdict: Verdict, node_count: int, groups: Sequence[FindingGroup]) -> str:
    """Count the nodes, waived failures and warnings. Identical findings count once."""
    passed_count = list(verdict.nodes.values()).count("accepted")
    parts = [f"{passed_count} of {format_count(node_count, 'node')} passed"]
    if verdict.excluded:
        parts.append(f"{len(verdict.excluded)} excluded")
    for severity, noun in (("waived", "waived failure"), ("warning", "warning")):
        if count := sum(group.first.severity == severity for group in groups):
            parts.append(format_count(count, noun))
    return ", ".join(parts)
