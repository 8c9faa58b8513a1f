"""Keeps pytest's own --junitxml from being green for a run that is not accepted."""

from typing import Literal

import pytest

from pytest_fabric.plugin.pytest_internals import send_to_junit_plugin
from pytest_fabric.reporting.report import Report
from pytest_fabric.reporting.text import format_finding_groups, sanitize_line


def add_verdict_case(config: pytest.Config, run: Report) -> None:
    """Add a failing test case to a run in which no test failed, such as an interrupted one."""
    lines = [
        *map(sanitize_line, (run.headline, *run.notes)),
        *(text for _, text in format_finding_groups(run.faults)),
    ]
    # JUnit shows the former as a failure, and the latter as an error.
    when: Literal["call", "setup"] = "call" if run.verdict.word == "rejected" else "setup"
    case = pytest.TestReport("verdict", ("", None, "verdict"), {}, "failed", "\n".join(lines), when)
    send_to_junit_plugin(config, case)
