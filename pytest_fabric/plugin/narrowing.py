"""Determines what the command line itself narrowed.

A partial run exits 0 only for that. Otherwise PYTEST_ADDOPTS, `addopts` or a conftest.py could
make a CI gate pass without the tests that the gate is for.
"""

from argparse import Namespace

import pytest

from pytest_fabric.plugin.collection import is_shipped_suite
from pytest_fabric.plugin.pytest_internals import parse_command_line
from pytest_fabric.runner.selection import Dimension

_OPTIONS_BY_DIMENSION: dict[Dimension, tuple[str, ...]] = {
    "tests": (
        *("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "file_or_dir"),
        *("lf", "stepwise", "stepwise_skip"),
    ),
    "nodes": ("fabric_nodes",),
    "level": ("fabric_level",),
}


def find_explicit_dimensions(config: pytest.Config) -> list[Dimension]:
    """Return the dimensions that the command line narrows, and nothing else does."""
    typed = parse_command_line(config)
    return [
        dimension
        for dimension, names in _OPTIONS_BY_DIMENSION.items()
        if any(values := _read_values(typed, names))
        and values == _read_values(config.option, names)
    ]


def _read_values(options: Namespace, names: tuple[str, ...]) -> list[object]:
    # A path outside the shipped suites adds tests, so it narrows nothing.
    suite_paths = [path for path in options.file_or_dir if is_shipped_suite(path)]
    values = {**vars(options), "file_or_dir": suite_paths}
    return [values.get(name) or None for name in names]
