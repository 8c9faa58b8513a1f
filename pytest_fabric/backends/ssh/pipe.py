"""A pipe to a program on a node, over SSH."""

import contextlib
import shlex
from collections.abc import Callable, Sequence

from paramiko import SSHException

from pytest_fabric.backends.ssh.login import translate_errors
from pytest_fabric.backends.ssh.session import SshSession
from pytest_fabric.rpc.transport import CONNECTION_LOST, OUTPUT_LIMIT_EXCEEDED, StderrReader

_READ_BYTES = 1 << 20


class SshPipe:
    """Owns its session, and shuts it down in `close`.

    The channel has no timeout: the stream's keepalive distinguishes a slow program from a lost
    connection.
    """

    def __init__(self, session: SshSession, argv: Sequence[str]) -> None:
        self._stream = session.stream
        with translate_errors(session, "while opening a session"):
            self._channel = session.open_session()
            self._channel.exec_command(shlex.join(argv))
        session.enable_keepalive()
        self._stderr = StderrReader(lambda: self._read(self._channel.recv_stderr), self.close)

    def send(self, data: bytes) -> None:
        try:
            if self._stream.closed_at is not None:
                raise EOFError
            self._channel.sendall(data)
        except (EOFError, SSHException) as error:
            raise BrokenPipeError("the connection has ended") from error

    def receive(self) -> bytes:
        return self._read(self._channel.recv)

    def read_stderr_tail(self) -> str:
        stderr_tail = self._stderr.read_tail()
        if self._stream.at_eof and not stderr_tail.startswith(OUTPUT_LIMIT_EXCEEDED):
            return f"{CONNECTION_LOST}: {self._stream.describe_disconnect()}"
        return stderr_tail

    def close(self) -> None:
        self._stream.shutdown()

    @staticmethod
    def _read(receive: Callable[[int], bytes]) -> bytes:
        with contextlib.suppress(EOFError, SSHException):
            return receive(_READ_BYTES)
        return b""
