"""The examples in docstrings are correct."""

import doctest
import importlib

import pytest

from tests.running import CHECKOUT

MODULE_NAMES = [
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts)
    for path in sorted(CHECKOUT.glob("pytest_fabric/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_pass(module_name):
    results = doctest.testmod(importlib.import_module(module_name))
    assert results.attempted > 0
    assert results.failed == 0
