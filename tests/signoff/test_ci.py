"""Runs the commands of the examples in docs/ci.md, with the simulator in place of a cluster."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.running import CHECKOUT, build_environment, write_target

BLOCKS = re.findall(r"```\w+\n(.*?)```", (CHECKOUT / "docs/ci.md").read_text(), re.S)


def parse_github_job():
    (job,) = yaml.safe_load(BLOCKS[0])["jobs"].values()
    uploads = [step["with"]["path"] for step in job["steps"] if "path" in step.get("with", {})]
    assert all(step["if"] == "always()" for step in job["steps"][-2:])
    return [step["run"] for step in job["steps"] if "run" in step], [*uploads, "step-summary"]


def parse_gitlab_job():
    (job,) = yaml.safe_load(BLOCKS[1]).values()
    assert job["artifacts"]["when"] == "always"
    return job["script"], [*job["artifacts"]["paths"], job["artifacts"]["reports"]["junit"]]


def parse_jenkins_job():
    files = re.findall(r"(?:junit|artifacts:) '(.*?)'", BLOCKS[2])
    return re.findall(r"sh '(.*)'", BLOCKS[2]), files


@pytest.mark.parametrize("example", [parse_github_job, parse_gitlab_job, parse_jenkins_job])
def test_the_job_fails_on_a_fault_and_leaves_its_files(example, tmp_path):
    commands, files = example()
    write_target(tmp_path, extends="crusoe-a100", nodes="gpu[01-02]")
    (tmp_path / "acceptance/evidence").mkdir(parents=True)  # Left by the previous CI job.
    env = build_environment(
        PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin",
        PYTEST_ADDOPTS="--fabric-simulate --fabric-fault=driver-old@gpu02 -p no:hypothesispytest",
        GITHUB_STEP_SUMMARY="step-summary",
    )
    for command in commands:
        completed = subprocess.run(
            ["sh", "-ec", command], cwd=tmp_path, env=env, capture_output=True
        )
        assert completed.returncode == command.startswith("pytest"), completed
    assert len(files) >= 2
    for pattern in files:
        assert list(tmp_path.glob(pattern.rstrip("/"))), pattern
    assert "<failure" in (tmp_path / "acceptance/junit.xml").read_text()
