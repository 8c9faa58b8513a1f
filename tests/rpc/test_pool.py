"""Tests the agent pool's typed errors, its log, and the general-purpose readers."""

import logging
import re
from contextlib import closing

import pytest

from pytest_fabric.backends.local.transport import LocalTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.remote_errors import ErrorKind
from pytest_fabric.rpc.pool import AgentPool
from tests.lab.common import write

SECRET = "Zq7hunter2xK"


def open_pool(python=None):
    return closing(AgentPool(LocalTransport(python), [Host("node", "node")], AccessConfig()))


@pytest.mark.parametrize(
    ("program", "kind", "keys"),
    [
        (None, ErrorKind.UNREACHABLE, {"error", "next", "unreachable", "cause"}),
        ("exit 1", ErrorKind.AGENT_START, {"error", "next"}),
        ("exec yes >&2", ErrorKind.PROTOCOL, {"error", "next"}),
    ],
)
def test_failure_has_a_kind_and_is_stored_as_an_error_response(tmp_path, program, kind, keys):
    python = tmp_path / "python"
    if program:
        write(python, f"#!/bin/sh\n{program}\n", 0o755)
    with open_pool(str(python)) as agents:
        response = agents.probe("node", {})
        error = agents.find_connection_error("node")
        assert agents.probe("node", {}) == response
    assert error.kind is kind
    assert (response["error"], set(response)) == (error.reason, keys)


def test_log_has_connections_durations_and_losses_but_no_content(caplog):
    caplog.set_level(logging.DEBUG, "pytest_fabric")
    kill_agent = "kill -KILL $(cut -d ' ' -f 4 /proc/$PPID/stat); sleep 600"
    with open_pool() as agents:
        assert SECRET in agents.run_script("node", f"echo {SECRET}", 60, 999)["stdout"]
        response = agents.run_script("node", f"echo {SECRET} >&2; {kill_agent}", 60, 999)
        assert agents.find_connection_error("node").reason == response["error"]
    messages = [record.getMessage() for record in caplog.records if record.levelno > logging.DEBUG]
    assert [re.sub(r"\d+\.\d{3}", "N", message) for message in messages] == [
        "node: connected in N s",
        "node: run request took N s",
        "node: run request failed after N s",
        "node: marked as lost (connection_lost)",
        "closed all connections (1)",
    ]
    assert SECRET not in caplog.text


def test_files_and_commands_readers_accept_any_section(tmp_path):
    file = write(tmp_path / "version", "1.2\n")
    sections = {
        "site_file": {"read": "files", "paths": [str(file), str(tmp_path / "absent")]},
        "site_tool": {"read": "commands", "scripts": {"tool": "echo out; exit 3"}},
    }
    with open_pool() as agents:
        response = agents.probe("node", sections)
    assert list(response["site_file"]["found"].values()) == ["1.2\n", {"error": "ENOENT"}]
    result = response["site_tool"]["found"]["tool"]
    assert (result["stdout"], result["status"]) == ("out\n", 3)
