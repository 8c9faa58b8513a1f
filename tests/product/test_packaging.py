"""A wheel and a git install, each in a new environment outside the checkout, run the main job."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.running import CHECKOUT, build_environment

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="not a git checkout"),
]


def run(*command, cwd):
    process = subprocess.run(
        command, cwd=cwd, env=build_environment(), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_in_any_directory(tmp_path, source):
    home, work = tmp_path / "env", tmp_path / "work"
    work.mkdir()
    venv.create(home)
    # The dependencies are added to sys.path, so that no network is needed. A path, unlike a
    # site directory, does not activate the editable install of the checkout.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin/python"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, CHECKOUT, cwd=work)
        (what,) = tmp_path.glob("*.whl")
    else:
        what = f"git+file://{CHECKOUT}"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, what, cwd=work)

    where = run(python, "-c", "from pytest_fabric.core.paths import *; print(SUITES)", cwd=work)
    assert where.startswith(str(packages))
    output = run(
        python, "-m", "pytest", "--target", "crusoe-a100", "--fabric-simulate", "-v", cwd=work
    )
    assert "suites/test_rdma.py::test_port_rate[gpu01]" in output
    (report,) = work.glob("reports/crusoe-a100/*/report.json")
    assert json.loads(report.read_text())["verdict"] == "accepted"
    assert "crusoe-a100" in run(home / "bin/pytest-fabric", "targets", cwd=work)
    shutil.rmtree(home)
