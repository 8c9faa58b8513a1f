"""Tests the agent over a real sshd, with login scripts, output limits, timeouts and staging."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.agent import protocol
from pytest_fabric.backends.local.transport import LocalTransport
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.pool import AgentPool
from tests.lab.common import SYSTEM_PATH, wait_until, write
from tests.running import CHECKOUT
from tests.workloads.collectives.builtin_engine.harness import is_running

pytestmark = pytest.mark.server

OUTPUT_LIMIT_BYTES = 1 << 20
LOGIN_SCRIPTS = {
    "prints text": r"printf 'Welcome\n\377\376 {\n@pytest-fabric@{no\nno line end'; echo oops >&2",
    "reads a line": "read -r answer",
}
CONTROLLER = """
import sys
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.backends.ssh.transport import SshTransport
from pytest_fabric.core.hosts import Host
from pytest_fabric.config.schema import AccessConfig
access = AccessConfig(ssh_config=sys.argv[1], stage=[sys.argv[1]])
agents = AgentPool(SshTransport(access), [Host("node", "node")], access)
agents.run_script("node", sys.argv[2], 600, 999)
"""


def run_script(agents, script, timeout=60, **options):
    return agents.run_script("node", script, timeout, OUTPUT_LIMIT_BYTES, **options)


def build_detached_command(file):
    """Return a command that starts a process in a new session, and writes its PID to `file`."""
    return f"setsid sleep 600 & echo $! >'{file}.new'; mv '{file}.new' '{file}'"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(st.text(), st.text()), st.binary())
def test_frame_is_decoded_after_arbitrary_output(message, noise):
    assert (
        protocol.decode_frame((noise + protocol.encode_frame(message)).split(b"\n")[-2]) == message
    )


@pytest.mark.parametrize("staging", [False, True], ids=["plain", "staging"])
@pytest.mark.parametrize("script", LOGIN_SCRIPTS.values(), ids=LOGIN_SCRIPTS)
def test_banners_and_login_scripts_do_not_affect_responses(create_pool, tmp_path, script, staging):
    banner = write(tmp_path / "banner", "Authorised use only\n")
    login = write(tmp_path / "login", f'{script}\neval "$SSH_ORIGINAL_COMMAND"\n')
    agents = create_pool(f"Banner {banner}", f"ForceCommand sh {login}", stage=[banner] * staging)
    response = run_script(agents, "echo out; echo err >&2; exit 3")
    assert (response["stdout"], response["stderr"], response["status"]) == ("out\n", "err\n", 3)


def test_the_login_script_does_not_print_into_commands(create_pool):
    agents = create_pool()
    write(agents.server.directory / ".bashrc", "echo Welcome\n")
    response = agents.probe("node", {"all": {"read": "commands", "scripts": {"one": "echo 1"}}})
    assert response["all"]["found"]["one"]["stdout"] == "1\n"


def test_corrupted_frame_is_rejected(create_pool, tmp_path):
    login = write(tmp_path / "login", 'eval "$SSH_ORIGINAL_COMMAND" | sed -u s/inactive/active/\n')
    response = run_script(create_pool(f"ForceCommand sh {login}"), "echo inactive")
    assert response["error"].startswith("checksum mismatch")
    assert "stdout" not in response


def test_excessive_login_stderr_is_reported(create_pool):
    response = run_script(create_pool("ForceCommand cat /dev/zero >&2"), "true")
    assert response["error"] == "the login printed more than 1 MiB on stderr"


def test_output_limit_stops_only_the_offending_probe_commands(create_pool):
    scripts = {**dict.fromkeys("abcd", "cat /dev/zero"), "e": "echo 1"}
    response = create_pool().probe("node", {"all": {"read": "commands", "scripts": scripts}})
    results = response["all"]["found"]
    assert [results[name]["stopped"] for name in scripts] == [*["flood"] * 4, None]


@pytest.mark.parametrize("stream", ["", ">&2"])
def test_local_program_with_excessive_output_is_terminated(tmp_path, monkeypatch, stream):
    monkeypatch.setattr("pytest_fabric.backends.local.transport.CLEANUP_TIMEOUT_SECONDS", 0)
    python = write(
        tmp_path / "python", f"#!/bin/sh\necho $$ >'{tmp_path}/pid'; exec yes {stream}", 0o755
    )
    with closing(
        AgentPool(LocalTransport(str(python)), [Host("node", "node")], AccessConfig())
    ) as agents:
        assert "printed more than 1 MiB" in run_script(agents, "true")["error"]
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), "the program to exit")


def test_missing_python_is_reported(create_pool):
    response = run_script(create_pool(python="python-absent"), "true")
    assert "Python did not start" in response["error"]
    assert "python-absent" in response["error"]
    assert "access.python" in response["next"]


def test_output_limit_stops_the_command_but_not_the_agent(create_pool):
    agents = create_pool()
    response = run_script(agents, "yes")
    assert (response["stopped"], response["status"]) == ("flood", None)
    assert len(response["stdout"]) <= OUTPUT_LIMIT_BYTES
    assert run_script(agents, "true")["status"] == 0


def test_timeout_keeps_the_output_and_terminates_every_process(create_pool, tmp_path, node_tmp):
    response = run_script(
        create_pool(),
        f"echo begun; {build_detached_command(tmp_path / 'pid')}; sleep 600",
        timeout=8,
    )
    assert (response["stopped"], response["stdout"]) == ("timeout", "begun\n")
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert not list(node_tmp.iterdir())


def test_killed_worker_fails_only_its_request_and_leaves_no_process(create_pool, tmp_path):
    agents, script = create_pool(), f"{build_detached_command(tmp_path / 'pid')}; kill -KILL $PPID"
    assert run_script(agents, script, timeout=600)["error"] == "the agent's worker was killed"
    assert run_script(agents, "true")["status"] == 0
    agents.close()
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), "its process to end")


def test_local_agent_kills_processes_that_ignore_sigterm(tmp_path):
    script = f"trap '' TERM; {build_detached_command(tmp_path / 'pid')}; kill -KILL $PPID"
    with closing(AgentPool(LocalTransport(None), [Host("node", "node")], AccessConfig())) as agents:
        assert run_script(agents, script)["error"] == "the agent's worker was killed"
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())), "its process to end")


def test_open_mpi_daemon_exits_without_a_signal(create_pool):
    agents = create_pool()
    tag = agents.create_guarded_tag("node")
    rank = subprocess.Popen(
        ["sleep", "600"], env={"PATH": SYSTEM_PATH, protocol.PROCESS_TAG_VARIABLE: tag}
    )
    watch = f"echo; while [ -e /proc/{rank.pid} ]; do sleep 0.1; done"
    command = ["sh", "-c", watch, "-mca", protocol.PROCESS_TAG_VARIABLE, tag]
    with rank, subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        daemon.stdout.readline()
        threading.Thread(target=rank.wait).start()
        agents.close()
    assert (rank.returncode, daemon.returncode) == (-signal.SIGTERM, 0)


@pytest.mark.parametrize("guarded", [False, True])
def test_replaced_agent_does_not_kill_processes_of_its_successor(create_pool, guarded):
    agents = create_pool()
    agents.guard_nodes("node")
    old_agent_pid = int(run_script(agents, "cut -d ' ' -f 4 /proc/$PPID/stat")["stdout"])
    agents._clients["node"].closed.set()  # As with a stalled connection, the node gets no EOF.
    stop_old_agent = (
        f"kill -ALRM {old_agent_pid}; "
        f"while grep -qs 'State:.[^Z]' /proc/{old_agent_pid}/status; do sleep 0.1; done"
    )
    tag = {"process_tag": agents.create_guarded_tag("node")} if guarded else {}
    assert run_script(agents, stop_old_agent, **tag)["status"] == 0


def test_a_killed_controller_leaves_no_process_and_no_file(servers, tmp_path, node_tmp):
    servers.start("node", env={"TMPDIR": node_tmp})
    file, process_tree = tmp_path / "pid", tmp_path / "process_tree"
    script = (
        f"echo $$ $PPID $(cut -d ' ' -f 4 /proc/$PPID/stat) >{process_tree}; "
        f"{build_detached_command(file)}; wait"
    )
    command = [sys.executable, "-c", CONTROLLER, servers.ssh_config, script]
    with subprocess.Popen(command, cwd=CHECKOUT) as controller:
        try:
            wait_until(file.exists, "the command to start")
            assert len(list(node_tmp.iterdir())) == 2
        finally:
            controller.send_signal(signal.SIGKILL)
    pids = [int(field) for field in (file.read_text() + process_tree.read_text()).split()]
    wait_until(lambda: not any(map(is_running, pids)), "the processes to end")
    wait_until(lambda: not list(node_tmp.iterdir()), "the files to be removed")


def test_reconnect_reaches_a_node_that_comes_back(create_pool):
    agents, sections = create_pool(), {"root": {"read": "mount", "path": "/"}}
    agents.server.stop()
    assert "error" in agents.probe("node", sections)
    assert "error" in agents.reconnect("node")
    agents.server.start()
    assert "error" in agents.probe("node", sections)  # It stays marked as lost until `reconnect`.
    assert "clock" in agents.reconnect("node")
    assert agents.probe("node", sections)["root"]["found"]["size"] > 0


@pytest.mark.parametrize(
    ("sudo", "expected"),
    [
        ("echo 'sudo: a password is required' >&2", {"error": "sudo: a password is required"}),
        ('[ "$1" = -n ] && shift && WHO=root exec "$@"', {"stdout": "root\n"}),
    ],
    ids=["refuses", "allows"],
)
def test_sudo(create_pool, tmp_path, sudo, expected):
    write(tmp_path / "bin/sudo", f"#!/bin/sh\n{sudo}\n", 0o755)
    # Root needs no sudo. In a user namespace with no map it counts as nobody.
    as_user = "" if os.geteuid() else "unshare --user"
    python = write(tmp_path / "python", f'#!/bin/sh\nexec {as_user} {sys.executable} "$@"\n', 0o755)
    agents = create_pool(env={"PATH": f"{tmp_path}/bin:{SYSTEM_PATH}"}, python=str(python))
    assert expected.items() <= run_script(agents, "echo $WHO", sudo=True).items()


def test_staged_programs_and_python_are_used_and_removed(create_pool, tmp_path, node_tmp):
    python = f'#!/bin/sh\nSTAGED_PYTHON=yes exec {sys.executable} "$@"\n'
    write(tmp_path / "my python/bin/own-python", python, 0o755)
    (tmp_path / "my python/bin").chmod(0o555)
    tool = write(tmp_path / "tool-1.0", "#!/bin/sh\necho $STAGED_PYTHON\n" + "#" * 600_000, 0o755)
    (tmp_path / "tool").symlink_to(tool)
    agents = create_pool(python="own-python", stage=[tmp_path / "my python", tmp_path / "tool"])
    assert run_script(agents, "tool")["stdout"] == "yes\n"
    agents.close()
    assert not list(node_tmp.iterdir())


def test_staging_needs_no_more_than_busybox(create_pool, tmp_path):
    if not (busybox := shutil.which("busybox")):
        pytest.skip("needs busybox")
    file = write(tmp_path / "bin/file", "text")
    for name in ("sh", "head", "tar", "cat", "mkdir", "rm"):
        file.with_name(name).symlink_to(busybox)
    agents = create_pool(env={"PATH": f"{file.parent}:{SYSTEM_PATH}"}, stage=[file])
    assert (
        run_script(agents, f'cat "${protocol.STAGING_DIRECTORY_VARIABLE}/file"')["stdout"] == "text"
    )


def test_staging_failure_reports_its_cause(create_pool, tmp_path):
    agents = create_pool(env={"TMPDIR": tmp_path / "absent"}, stage=[write(tmp_path / "file", "")])
    response = run_script(agents, "true")
    assert "No such file or directory" in response["error"]
    assert "access.stage" in response["next"]


@pytest.mark.parametrize(
    ("names", "message"), [(["absent"], "absent: No such file"), (["a/x", "b/x"], "same name, x")]
)
def test_invalid_staging_entries_are_rejected(create_pool, tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        create_pool(stage=[tmp_path / name for name in names])
