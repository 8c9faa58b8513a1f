"""The interface of a transport: a bidirectional pipe to a program on a node."""

from collections.abc import Callable, Sequence
from typing import Protocol

from pytest_fabric.core.hosts import Host
from pytest_fabric.core.remote_errors import ErrorKind, RemoteError
from pytest_fabric.core.threads import start_thread

MAX_UNFRAMED_BYTES = 1 << 20  # The limit, for each stream, on output that is not an agent's frame.
# `read_stderr_tail` starts with one of these if the program did not cause the disconnect.
CONNECTION_LOST = "the connection was lost"
OUTPUT_LIMIT_EXCEEDED = f"the login printed more than {MAX_UNFRAMED_BYTES >> 20} MiB"
_TAIL_BYTES = 4096


class UnreachableError(Exception):
    """No pipe could be opened.

    `reason` names no node, so that equal reasons fold into one message. `is_node_fault` is false
    if the problem is on the controller's side, such as an unknown host key or a dead jump host.
    `cause` is the id of the check that reports the problem if a scheduler withholds the node.
    """

    def __init__(
        self, reason: str, next_step: str, *, is_node_fault: bool = True, cause: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.next_step = next_step
        self.is_node_fault = is_node_fault
        self.cause = cause

    def to_remote_error(self) -> RemoteError:
        return RemoteError(
            ErrorKind.UNREACHABLE,
            self.reason,
            self.next_step,
            is_node_fault=self.is_node_fault,
            cause=self.cause,
        )


class Pipe(Protocol):
    def send(self, data: bytes) -> None:
        """Write all of `data` to the program's stdin, or raise OSError."""

    def receive(self) -> bytes:
        """Block until the program's stdout has data; return b"" at end of file or disconnect."""

    def read_stderr_tail(self) -> str:
        """Return the end of the program's stderr, blocking for about a second at most."""

    def close(self) -> None:
        """Close the program's stdin and unblock waiting threads. Idempotent and thread-safe."""


class StderrReader:
    """Drains a program's stderr and keeps its tail; closes the pipe at MAX_UNFRAMED_BYTES."""

    def __init__(self, read: Callable[[], bytes], close_pipe: Callable[[], None]) -> None:
        self._tail = b""
        self._error: Exception | None = None

        def stop_reading(error: Exception) -> None:
            self._error = error
            close_pipe()

        self._thread = start_thread(lambda: self._drain(read, close_pipe), stop_reading)

    def read_tail(self) -> str:
        self._thread.join(1)
        if self._error:
            raise self._error
        return self._tail.decode(errors="replace")

    def _drain(self, read: Callable[[], bytes], close_pipe: Callable[[], None]) -> None:
        byte_count = 0
        while data := read():
            byte_count, self._tail = byte_count + len(data), (self._tail + data)[-_TAIL_BYTES:]
            if byte_count > MAX_UNFRAMED_BYTES:
                self._tail = f"{OUTPUT_LIMIT_EXCEEDED} on stderr".encode()
                close_pipe()
                return


class Transport(Protocol):
    def open(self, host: Host, argv: Sequence[str]) -> Pipe:
        """Start `argv` within the connect timeout, or raise UnreachableError. Thread-safe."""

    def close(self) -> None:
        """Close every connection, including those that are still being opened."""
