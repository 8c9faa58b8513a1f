"""A stream through a ProxyCommand. Paramiko's uses no shell, and busy-loops after exit."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading

from pytest_fabric.backends.ssh.stream import SshStream
from pytest_fabric.backends.ssh.tcp import create_connect_error
from pytest_fabric.rpc.transport import UnreachableError

_HOST_IS_DOWN = re.compile("Connection refused|No route to host|Connection timed out")
_THROTTLED = re.compile("_exchange_identification|Connection (closed|reset) by")
_START_LOCK = threading.Lock()  # Popen temporarily needs additional file descriptors.


class ProxyCommandStream(SshStream):
    def __init__(self, command: str, hostname: str, timeout: float) -> None:
        self._hostname = hostname
        self._stderr_text = ""
        self._close_lock = threading.Lock()
        with _START_LOCK, contextlib.ExitStack() as on_failure:
            self._stderr = on_failure.enter_context(tempfile.TemporaryFile())
            parent_socket, child_socket = map(on_failure.enter_context, socket.socketpair())
            self._process = subprocess.Popen(
                [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {command}"],
                stdin=child_socket.fileno(),
                stdout=child_socket.fileno(),
                stderr=self._stderr,
                # Without a terminal or an askpass program, a nested ssh cannot prompt.
                env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )
            on_failure.pop_all()
            child_socket.close()
        super().__init__(parent_socket, timeout)

    def close(self) -> None:
        super().close()
        self._reap_process()

    def describe_disconnect(self) -> str:
        if self.at_eof and not self.timed_out:
            self._reap_process()
            if self._stderr_text:
                return f"ProxyCommand exited: {self._stderr_text}"
        return super().describe_disconnect()

    def _reap_process(self) -> None:
        with self._close_lock:
            if self._stderr.closed:
                return
            try:
                self._process.wait(1)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            with self._stderr:
                output = os.pread(self._stderr.fileno(), 1024, 0).decode(errors="replace")
            self._stderr_text = " ".join(output.split())

    def get_connect_error(self) -> UnreachableError | None:
        stderr_text = self._stderr_text
        if not stderr_text or _THROTTLED.search(stderr_text):
            return None
        # "ssh: connect to host" means that a nested ssh cannot reach the intermediate host.
        if (
            match := _HOST_IS_DOWN.search(stderr_text)
        ) and "ssh: connect to host" not in stderr_text:
            return create_connect_error(match[0])
        message = re.sub(rf"(?<![\w.-]){re.escape(self._hostname)}(?![\w-])", "%h", stderr_text)
        return UnreachableError(
            f"ProxyCommand failed: {message}",
            "Correct ProxyCommand in your ssh_config.",
            is_node_fault=False,
        )

    def _interrupt(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGHUP)
        super()._interrupt()
