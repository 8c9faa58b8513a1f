"""Helpers for tests that edit the example logs and pass them to `inspect nccl`."""

import json
import re

from tests.running import CHECKOUT, write_target

CASES_DIRECTORY = CHECKOUT / "tests/data/cases"


def read_case(name):
    return (CASES_DIRECTORY / name).read_text()


def remove_lines(log, pattern):
    return "".join(line for line in log.splitlines(True) if not re.search(pattern, line))


def format_info(host, *messages):
    """Return NCCL INFO lines for `messages`, with the PID of `host` in the example logs."""
    pid = 4100 + 100 * int(host[-2:])
    return "".join(f"{host}:{pid}:{pid} [0] NCCL INFO {message}\n" for message in messages)


def inspect_log(cli, directory, log, **target_keys):
    """Return the exit status and the JSON output. With no `target_keys` there is no target."""
    (directory / "sent.log").write_text(log)
    options = []
    if target_keys:
        write_target(directory, **target_keys)
        options.append("--target=site")
    run = cli("inspect", "nccl", "sent.log", "--json", *options)
    return run.status, json.loads(run.output)


def list_findings(report, *fields):
    return [tuple(finding[field] for field in fields) for finding in report["findings"]]
