"""Inputs rebuilt from public reports. index.json has each command and its model-labelled result."""

import json
import re
from pathlib import Path

import pytest

CASES_DIRECTORY = Path(__file__).parents[1] / "data/cases"
CASES = json.loads((CASES_DIRECTORY / "index.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_prints_the_expected_output(cli, monkeypatch, case):
    monkeypatch.chdir(CASES_DIRECTORY)
    run = cli(*case["args"])

    def is_printed(pattern):
        return re.search(pattern, run.output, re.IGNORECASE) is not None

    context = f"{case['expected']}\n{run.output}"
    assert run.status == case["exit"], context
    assert [pattern for pattern in case["contains"] if not is_printed(pattern)] == [], context
    assert [pattern for pattern in case["excludes"] if is_printed(pattern)] == [], context
