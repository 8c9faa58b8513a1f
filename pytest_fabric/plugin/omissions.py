"""Rejects a run from which checks are missing although the user deselected none."""

from collections.abc import Collection, Iterable
from pathlib import Path

import pytest

from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hostlist import fold

_SHOWN = 3


class OmissionGuard:
    def __init__(self, target: Target) -> None:
        self.files_with_tests: set[Path] = set()
        self.deselected: set[pytest.Item] = set()
        self._target = target
        self._collection_failed = False  # That is reported, and explains what is missing.

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.files_with_tests.add(item.path)

    def pytest_deselected(self, items: Iterable[pytest.Item]) -> None:
        self.deselected.update(items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_failed |= not report.passed

    def reject_empty_suites(self) -> None:
        files = {path.resolve() for path in self.files_with_tests}
        for suite in () if self._collection_failed else self._target.settings.suites:
            if not any(file.is_relative_to(suite.resolve()) for file in files):
                message = f"pytest finds no test in {suite}; it looks for test_* in test_*.py"
                raise self._target.document.make_error(("suites",), message)

    def reject_dropped_checks(self, checks: Collection[str]) -> None:
        if checks and not self._collection_failed:
            more = f" and {len(checks) - _SHOWN} more" if len(checks) > _SHOWN else ""
            raise InputError(
                f"a conftest.py or a plugin keeps {fold(sorted(checks)[:_SHOWN])}{more} from "
                "running. Run elsewhere or with --noconftest, or use `skip` in the target."
            )
