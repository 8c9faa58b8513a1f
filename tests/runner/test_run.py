"""The runner gives the same results with and without pytest."""

import pytest

from tests.running import run_pytest, run_simulation

FAULTS = ("slow-link@gpu02/mlx5_3", "gpu-missing@gpu03", "slow-gpu@gpu04")


def strip_times(run):
    return [{**result, "measured": None} for result in run.report["results"]]


@pytest.mark.parametrize("target", ["crusoe-a100", "deepops-slurm"])
def test_runner_and_pytest_give_the_same_report(simulate, tmp_path, target):
    direct = run_simulation(tmp_path, target, *FAULTS)
    through_pytest = simulate(target, *(f"--fabric-fault={fault}" for fault in FAULTS))
    assert (direct.verdict, direct.status) == (through_pytest.verdict, 1) == ("rejected", 1)
    assert strip_times(direct) == strip_times(through_pytest)
    assert direct.report["requirements"] == through_pytest.report["requirements"]


def test_log_cli_level_shows_the_log(tmp_path):
    run = run_pytest(tmp_path, "--target=local", "--fabric-simulate", "--log-cli-level=INFO")
    assert "run of local at level quick" in run.output
