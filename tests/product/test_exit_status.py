"""A partial run exits 0 only if the command line itself narrowed it."""

import pytest
from junitparser import JUnitXml

from tests.running import write_target

QUICK = {"extends": "crusoe-a100", "nodes": "gpu[01-02]", "acceptance": {"level": "quick"}}
DESELECTING_CONFTEST = """
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=items[-1:])
    del items[-1:]
"""


def is_red(path):
    return any(suite.errors or suite.failures for suite in JUnitXml.fromfile(str(path)))


@pytest.mark.parametrize(
    "option", ["-knot nccl", "-mrdma", "--fabric-nodes=gpu01", "--fabric-level=quick"]
)
def test_narrowing_exits_0_only_from_the_command_line(simulate, tmp_path, monkeypatch, option):
    write_target(tmp_path, extends="crusoe-a100", nodes="gpu[01-02]")
    typed = simulate("site", option)
    assert (typed.verdict, typed.status) == ("partial", 0), typed.output
    assert not is_red(typed.directory / "junit.xml")

    monkeypatch.setenv("PYTEST_ADDOPTS", repr(option))
    inherited = simulate("site", "--junitxml=pytest.xml")
    assert (inherited.verdict, inherited.status) == ("partial", 1)
    assert "PYTEST_ADDOPTS" in inherited.output
    assert is_red(inherited.directory / "junit.xml")
    assert is_red(tmp_path / "pytest.xml")


@pytest.mark.parametrize(
    ("name", "text"),
    [("pytest.ini", "[pytest]\naddopts = -m host\n"), ("conftest.py", DESELECTING_CONFTEST)],
)
def test_narrowing_by_project_files_exits_1(simulate, tmp_path, name, text):
    write_target(tmp_path, **QUICK)
    (tmp_path / name).write_text(text)
    run = simulate("site", "--import-mode=importlib")
    assert (run.verdict, run.status) == ("partial", 1), run.output


@pytest.mark.parametrize("option", ["--collect-only", "--fixtures"])
def test_dry_run_exits_0_only_from_the_command_line(simulate, tmp_path, monkeypatch, option):
    write_target(tmp_path, **QUICK)
    assert simulate("site", option).status == 0
    monkeypatch.setenv("PYTEST_ADDOPTS", option)
    inherited = simulate("site")
    assert (inherited.status, "PYTEST_ADDOPTS" in inherited.output) == (4, True)


def test_typed_option_does_not_cover_an_inherited_one(simulate, tmp_path, monkeypatch):
    write_target(tmp_path, **QUICK)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-m host")
    assert simulate("site", "--fabric-nodes=gpu01").status == 1
    assert simulate("site", "-k", "test_reachable").status == 1
    assert simulate("site", "-m", "rdma").status == 0  # It replaces the inherited value.


def test_path_of_site_tests_does_not_make_a_typed_selection_implicit(simulate, tmp_path):
    write_target(tmp_path, **QUICK)
    (tmp_path / "test_added_path.py").write_text("def test_name(node):\n    assert node.name\n")
    run = simulate("site", "-k", "test_name", "test_added_path.py")
    assert (run.verdict, run.status) == ("partial", 0), run.output
