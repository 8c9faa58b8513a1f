"""Which results a run is expected to produce, and which of them were selected."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pytest_fabric.config.schema import Level
from pytest_fabric.config.target import Target
from pytest_fabric.core.results import ResultKey
from pytest_fabric.runner.checks import Check, get_shipped_checks

Dimension = Literal["tests", "nodes", "level"]  # What a user can narrow.


@dataclass(frozen=True)
class Selection:
    checks: Mapping[str, Check]  # By id, in execution order, with the site's own.
    expected_results: Collection[ResultKey]  # Of a complete run.
    tests: Mapping[str, ResultKey] | None  # The selected tests by id; None if collection failed.
    omits_site_tests: bool
    explicit_dimensions: Collection[Dimension]  # Those that the command line narrowed.


@dataclass(frozen=True)
class Narrowing:
    """One reason why a run is partial."""

    note: str
    dimension: Dimension | None = None  # None if no option can request it.


def iterate_shipped_results(target: Target, level: Level) -> Iterator[ResultKey]:
    """Yield the check and node of each shipped result that a complete run has, in order."""
    for check in get_shipped_checks().values():
        if check.is_enabled_at(level):
            nodes = target.nodes if check.per_node else (None,)
            yield from ((check.id, node) for node in nodes if check.is_covered(target, node))
