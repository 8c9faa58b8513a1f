"""An exception in pytest-fabric gives an `unknown` result, and its traceback is stored."""

import json
import logging
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from pytest_fabric.backends.local.transport import LocalPipe, LocalTransport
from pytest_fabric.backends.slurm.relay_step import RelayStep
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.core.internal_errors import AgentError
from pytest_fabric.core.remote_errors import ErrorKind
from pytest_fabric.core.threads import map_concurrently, run_groups
from pytest_fabric.rpc.client import AgentClient, NoResponseError
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.rpc.transport import StderrReader
from tests.running import CHECKOUT, run_pytest, write_target

SECRET = "Zq7hunter2xK"


def raise_error(*_):
    raise KeyError("injected")


@pytest.fixture
def agents():
    with closing(AgentPool(LocalTransport(None), [Host("node", "node")], AccessConfig())) as agents:
        yield agents


def assert_reported(response, caplog):
    assert response["error"] == "pytest-fabric failed: KeyError: 'injected'"
    assert "in raise_error" in response["traceback"]
    assert 'File "/' not in response["traceback"]
    (record,) = caplog.records
    assert record.levelno == logging.ERROR
    assert response["traceback"] in record.getMessage()


def test_error_in_nested_thread_fails_only_its_group(caplog):
    def measure_group(index):
        map_concurrently(raise_error, range(index))  # The result is discarded, as for a clean-up.
        return {"status": 0}

    healthy, failed = run_groups(measure_group, [0, 1])
    assert healthy == {"status": 0}
    assert_reported(failed, caplog)


def test_guard_raises_controller_error(agents, monkeypatch):
    monkeypatch.setattr(LocalTransport, "open", raise_error)
    with pytest.raises(KeyError, match="injected"):
        agents.guard_nodes("node")


def test_guard_raises_agent_error_and_can_be_repeated(agents, monkeypatch):
    send_request = AgentClient.send_request

    def send_invalid_request(client, request, seconds):
        client.guarded_tag = request["process_tag"]
        return send_request(client, {"do": "invalid"}, seconds)

    monkeypatch.setattr(AgentClient, "send_request", send_invalid_request)
    for _ in range(2):
        with pytest.raises(AgentError, match="'guard' failed on node") as raised:
            agents.guard_nodes("node")
        assert "in _handle_request" in raised.value.__notes__[0]


def test_agent_traceback_is_returned_and_logged(agents, caplog):
    response = agents.send_request("node", {"do": "invalid"})
    assert "ValueError: unknown operation 'invalid'" in response["traceback"]
    assert response["traceback"] in caplog.text


def test_failed_process_cleanup_raises(agents):
    with pytest.raises(AgentError, match="KeyError: 'process_tag'"):
        agents.send_request("node", {"do": "terminate_processes"})


def test_error_in_client_reader_becomes_the_response(agents, monkeypatch, caplog):
    monkeypatch.setattr(AgentClient, "_handle_line", raise_error)
    assert_reported(agents.probe("node", {}), caplog)


def test_error_in_client_writer_becomes_the_response(caplog):
    pipe = LocalPipe([sys.executable, "-c", "import sys; sys.stdin.read()"])
    with pytest.raises(NoResponseError) as raised:
        AgentClient(pipe, map(raise_error, [0])).send_request({"do": "probe"}, 60)
    assert raised.value.error.kind is ErrorKind.INTERNAL
    assert_reported(raised.value.to_response(), caplog)


def test_error_in_stderr_reader_closes_the_pipe_and_is_raised():
    calls = []
    with pytest.raises(KeyError, match="injected"):
        StderrReader(raise_error, lambda: calls.append("close")).read_tail()
    assert calls == ["close"]


def test_error_in_slurm_step_reader_is_raised():
    step = RelayStep(SimpleNamespace(receive=raise_error, send=len), ["node"])
    with pytest.raises(KeyError, match="injected"):
        step.wait_for_relay("node", 60)


def test_run_is_incomplete_and_stores_redacted_traceback(tmp_path, monkeypatch):
    (tmp_path / "inject_error.py").write_text(
        "import os\n"
        "from pytest_fabric.backends.local.transport import LocalTransport\n"
        "LocalTransport.open = lambda *_: {}[os.environ['SITE_TOKEN']]\n"
    )
    monkeypatch.setenv("SITE_TOKEN", SECRET)
    monkeypatch.setenv("PYTHONPATH", f"{CHECKOUT}:{tmp_path}")
    target = write_target(tmp_path, extends="local", description="${SITE_TOKEN}")
    log_file = tmp_path / "pytest.log"
    run = run_pytest(tmp_path, f"--target={target}", "-p", "inject_error", f"--log-file={log_file}")
    assert (run.verdict, run.get_results("failed")) == ("incomplete", {}), run.output
    assert "pytest-fabric failed: KeyError: '[redacted]'" in run.output
    journal = (run.directory / "evidence/journal.jsonl").read_text()
    traceback = json.loads(journal.splitlines()[0])["answer"]["traceback"]
    assert 'File "pytest_fabric/rpc/pool.py"' in traceback
    assert traceback in log_file.read_text()
    assert SECRET not in journal + run.output + log_file.read_text()
