"""A project that defines its own `--target` option keeps working when this package is installed."""

import subprocess
import sys

import pytest

from tests.lab.common import write
from tests.running import build_environment, run_pytest

TEST = "def test_option(pytestconfig):\n    assert pytestconfig.getoption('target') == {!r}\n"


@pytest.mark.parametrize(
    ("definition", "conftest", "arguments", "expected"),
    [
        ("default='dev'", "conftest.py", [], "dev"),
        ("", "conftest.py", ["--target", "staging"], "staging"),
        ("required=True", "conftest.py", ["--target=prod.yaml"], "prod.yaml"),
        ("nargs='+'", "conftest.py", ["--target", "x86", "arm"], ["x86", "arm"]),
        ("action='store_true'", "unit/conftest.py", ["--target", "unit"], True),
        ("default='dev'", "unit/conftest.py", [], "dev"),  # Loaded only during collection.
    ],
)
def test_project_keeps_its_own_option(tmp_path, definition, conftest, arguments, expected):
    add_option = f"def pytest_addoption(parser):\n    parser.addoption('--target', {definition})\n"
    write(tmp_path / conftest, add_option)
    write(tmp_path / "unit/test_own.py", TEST.format(expected))
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *arguments]
    run = subprocess.run(
        command, cwd=tmp_path, env=build_environment(), capture_output=True, text=True
    )
    assert (run.returncode, "1 passed" in run.stdout) == (0, True), run.stdout + run.stderr


def test_such_a_project_can_test_a_cluster_too(tmp_path):
    write(tmp_path / "conftest.py", "def pytest_addoption(parser): parser.addoption('--target')")
    refused = run_pytest(tmp_path, "--target=local", "--fabric-simulate")
    assert (refused.status, "--fabric-target" in refused.output) == (4, True)
    run = run_pytest(tmp_path, "--fabric-target", "local", "--fabric-simulate")
    assert run.verdict == "accepted"
