"""Forwards a request to a second agent under `sudo -n`, which exits when this one does."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Optional

from pytest_fabric.agent import protocol
from pytest_fabric.agent.commands import SendOutput


class SudoAgent:
    def execute(
        self, request: protocol.Message, send: Optional[SendOutput] = None
    ) -> protocol.Message:
        """Execute `request` as root, with a timeout: sudo hangs if LDAP or DNS is unreachable."""
        response: protocol.Message = {}
        responded = threading.Event()

        def forward() -> None:
            try:
                response.update(_forward_request(request, send, responded))
            except Exception as error:
                response.update(protocol.describe_error(error))
            finally:
                responded.set()

        thread = threading.Thread(target=forward, daemon=True)
        thread.start()
        seconds = request["timeout"]
        if not responded.wait(seconds):
            next_step = "Run `sudo -n true` on the node. It may be blocked on DNS or LDAP."
            return {"error": f"sudo timed out after {seconds:g} s", "next": next_step}
        thread.join()
        return response


def _forward_request(
    request: protocol.Message, send: Optional[SendOutput], responded: threading.Event
) -> protocol.Message:
    pipe = subprocess.PIPE
    try:
        process: Any = subprocess.Popen(
            ["sudo", "-n", sys.executable, *protocol.BOOTSTRAP],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
        )
    except OSError as error:
        return {"error": f"sudo cannot be run: {error.strerror}", "sudo": True}
    root_request = {**request, "id": 0, "sudo": False, "no_watchdog": True}
    with suppress(OSError):  # If sudo denies access, it closes the pipe and explains on stderr.
        process.stdin.write(
            protocol.AGENT_STATE["payload"] + json.dumps(root_request).encode() + b"\n"
        )
        process.stdin.flush()
    for message in filter(None, map(protocol.decode_frame, process.stdout)):
        responded.set()
        if "response" in message:
            process.stdin.close()
            return dict(message["response"])
        if send and "stream" in message:
            send(stream=message["stream"], text=message["text"])
    reason = process.stderr.read().decode(errors="replace").strip()
    return {"error": reason[-300:] or "sudo exited with no output", "sudo": True}
