"""Runs shell scripts with a timeout and an output limit."""

import codecs
import os
import select
import subprocess
import time
from typing import Any, Callable, Dict, List, Optional

from pytest_fabric.agent.cleanup import CLEANUP_REGISTRY, kill_process_group
from pytest_fabric.agent.protocol import PROCESS_TAG_VARIABLE, Message

SendOutput = Callable[..., None]
CAPTURE_LIMIT_BYTES = 4 << 20
_TRUNCATED_OUTPUT_BYTES = 4096
_TMPDIR_HINT = "Free up space in the node's /tmp, or set TMPDIR in its login environment."
_ADMIN_PATH = ":/usr/local/sbin:/usr/sbin:/sbin"


def run_script(request: Message, send: SendOutput) -> Message:
    """Run the script and stream its output, so that a disconnect or a hang still leaves a log."""
    import tempfile

    try:
        with CLEANUP_REGISTRY.lock:
            directory = tempfile.mkdtemp(prefix="pytest-fabric-")
            CLEANUP_REGISTRY.directories.append(directory)
            CLEANUP_REGISTRY.process_tags.append(request["process_tag"])
        # A script that contains a hostfile can exceed the maximum length of an argument.
        script = os.path.join(directory, "script")
        with open(script, "wb") as file:
            file.write(request["script"].encode())
    except OSError as error:
        return {"error": f"cannot create a temporary file: {error.strerror}", "next": _TMPDIR_HINT}
    environment = {**os.environ, PROCESS_TAG_VARIABLE: request["process_tag"], "TMPDIR": directory}
    return execute_process(
        ["bash", script], environment, request["timeout"], request["limit"], send
    )


def capture_script(script: str, timeout: float) -> Message:
    output: Dict[str, List[str]] = {"stdout": [], "stderr": []}

    def append_output(stream: str, text: str) -> None:
        output[stream].append(text)

    environment = {**os.environ, "LC_ALL": "C", "PATH": os.environ.get("PATH", "") + _ADMIN_PATH}
    exit_info = execute_process(
        ["bash", "-c", script], environment, timeout, CAPTURE_LIMIT_BYTES, append_output
    )
    max_length = _TRUNCATED_OUTPUT_BYTES if exit_info["stopped"] == "flood" else CAPTURE_LIMIT_BYTES
    return {
        **exit_info,
        **{stream: "".join(parts)[:max_length] for stream, parts in output.items()},
    }


def execute_process(
    argv: List[str], env: Dict[str, str], timeout: float, limit_bytes: int, send: SendOutput
) -> Message:
    with CLEANUP_REGISTRY.lock:
        if CLEANUP_REGISTRY.is_closed:
            return {"status": None, "stopped": "timeout"}
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        CLEANUP_REGISTRY.process_groups.append(process.pid)
    stop_reason = _relay_output(process, time.monotonic() + timeout, limit_bytes, send)
    # A tagged command gets SIGTERM first, from the cleanup registry.
    if stop_reason and PROCESS_TAG_VARIABLE not in env:
        kill_process_group(process.pid)
    return {"status": None if stop_reason else process.returncode, "stopped": stop_reason}


def _relay_output(
    process: Any, deadline: float, limit_bytes: int, send: SendOutput
) -> Optional[str]:
    streams = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
    decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in streams}
    poll = select.poll()
    for pipe in streams:
        poll.register(pipe, select.POLLIN)
    while time.monotonic() < deadline:
        has_exited = process.poll() is not None
        ready = poll.poll(0 if has_exited else 100 if streams else 1)
        # The script's background processes may keep the pipes open.
        if has_exited and not ready:
            return None
        for pipe, _ in ready:
            data = os.read(pipe, 1 << 16)
            limit_bytes -= len(data)
            if limit_bytes < 0:
                return "flood"
            text = decoders[pipe].decode(data, final=not data)
            if text:
                send(stream=streams[pipe], text=text)
            if not data:
                poll.unregister(pipe)
                del streams[pipe]
    return "timeout"
