"""Runs against a fake dstack CLI that logs its calls and is missing, slow or failing."""

import json

import pytest

from tests.lab.common import write
from tests.running import run_pytest, write_target

FLEET = json.dumps({"name": "crusoe-fleet", "instances": []})
NOT_FOUND_SCRIPT = "echo Run x not found; exit 1"


def render_task_script(status, *attempts):
    jobs = [
        {"job_spec": {"job_num": rank, "job_name": f"x-{rank}-0"}, "job_submissions": [attempt]}
        for rank, attempt in enumerate(attempts)
    ]
    return f"echo '{json.dumps({'status': status, 'jobs': jobs})}'"


@pytest.fixture
def run_with_fake_cli(simulate, tmp_path):
    def run(*arguments, settings=None, in_subprocess=False, **subcommands):
        subcommands = {"fleet": f"echo 'A new version is available'; echo '{FLEET}'", **subcommands}
        cases = "".join(f"{subcommand}) {script};;\n" for subcommand, script in subcommands.items())
        script = f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\ncase $1 in\n{cases}esac\n'
        program = write(tmp_path / "dstack", script, 0o755)
        section = {"program": program, **(settings or {})}
        write_target(tmp_path, extends="crusoe-a100-dstack", dstack=section)
        if in_subprocess:
            finished = run_pytest(tmp_path, "--target=site", "-k", "reachable", *arguments)
        else:
            finished = simulate("site", "-k", "reachable", *arguments, simulated=False)
        calls = tmp_path / "calls"
        return finished, calls.read_text().splitlines() if calls.exists() else []

    return run


def get_unknown_reasons(run):
    assert (run.verdict, run.get_results("failed")) == ("incomplete", {}), run.output
    return " ".join(finding["found"] for _, _, finding in run.get_findings("unknown"))


def test_collection_does_not_call_dstack(run_with_fake_cli):
    run, calls = run_with_fake_cli("--collect-only")
    assert (run.status, calls) == (0, [])
    assert "test_reachable[rank1]" in run.output


def test_missing_cli_error_names_the_extra(run_with_fake_cli):
    run, _ = run_with_fake_cli(settings={"program": "/no/such/dstack"})
    assert run.status == 4
    assert "pytest-gpu-fabric[dstack]" in run.output


def test_node_count_mismatch_is_rejected(run_with_fake_cli):
    run, calls = run_with_fake_cli("--fabric-nodes=rank0")
    assert (run.status, calls) == (4, [])
    assert "dstack.nodes: differs from" in run.output


def test_unreachable_server_is_reported_before_submission(run_with_fake_cli):
    down = "echo Failed to connect to dstack server; exit 1"
    run, calls = run_with_fake_cli(fleet=down, settings={"project": "ml"})
    assert (run.status, calls) == (4, ["fleet --project ml get crusoe-fleet --json"])
    assert "Failed to connect" in run.output


def test_start_timeout_stops_the_task_and_keeps_the_fleet(run_with_fake_cli):
    waiting = render_task_script("provisioning", {"status": "pulling"}, {"status": "running"})
    run, calls = run_with_fake_cli(
        run=waiting, stop=NOT_FOUND_SCRIPT, settings={"start_timeout": 0.001}
    )
    assert "rank0 pulling" in get_unknown_reasons(run)
    assert [call.split()[0] for call in calls] == ["fleet", "apply", "run", "stop"]


def test_a_task_is_stopped_if_the_run_is_cancelled_while_it_is_submitted(
    run_with_fake_cli, tmp_path
):
    slow_apply = f"kill -TERM $PPID; sleep 2; echo submitted >>{tmp_path}/calls"
    run, calls = run_with_fake_cli(
        apply=slow_apply, run=render_task_script("submitted"), stop=NOT_FOUND_SCRIPT, apart=True
    )
    assert run.status == 2, run.output
    subcommands = [call.split()[0] for call in calls]
    assert subcommands.index("stop") > subcommands.index("submitted")


def test_task_is_stopped_after_submission_timeout(run_with_fake_cli):
    settings = {"command_timeout": 3, "apply_fleet": True}
    run, calls = run_with_fake_cli(apply="exec sleep 600", stop=NOT_FOUND_SCRIPT, settings=settings)
    assert "timed out after 3 s" in get_unknown_reasons(run)
    assert [call.split()[:2] for call in calls[-2:]] == [["stop", "-y"], ["fleet", "delete"]]


@pytest.mark.parametrize("printed", ["echo", "echo '{\"status\": '", "echo '{\"jobs\": 1}'"])
def test_unparsable_response_is_unknown(run_with_fake_cli, printed):
    run, _ = run_with_fake_cli(run=printed, stop=NOT_FOUND_SCRIPT)
    assert "cannot parse dstack's response" in get_unknown_reasons(run)


def test_failed_fleet_deletion_prints_the_cleanup_command(run_with_fake_cli):
    settings = {"command_timeout": 2, "apply_fleet": True}
    denied_script = "echo Access is denied; exit 1"
    run, calls = run_with_fake_cli(
        run=NOT_FOUND_SCRIPT, stop=NOT_FOUND_SCRIPT, fleet=denied_script, settings=settings
    )
    assert f"may still cost money: run `dstack fleet delete {calls[-1].split()[-1]}`" in run.output


def test_secret_in_failed_download_is_redacted(run_with_fake_cli):
    exited = {"status": "failed", "termination_reason": "container_exited_with_error"}
    terminating = {"status": "terminating", "termination_reason": "terminated_by_server"}
    run, _ = run_with_fake_cli(
        run=render_task_script("terminating", terminating, {**exited, "exit_status": 22}),
        logs="echo 'curl: (22) https://me:hunter2hunter2@example.com/x: 403'",
        stop=NOT_FOUND_SCRIPT,
    )
    assert "rank1 exited with status 22: curl: (22)" in get_unknown_reasons(run)
    file_texts = [path.read_text() for path in run.directory.rglob("*") if path.is_file()]
    assert not any("hunter2" in text for text in (*file_texts, run.output))
