"""The byte stream under an SSH connection, with a timeout on every read and write.

The timeout measures the peer's inactivity at the socket, so a controller that is slow to read
buffered data does not cause one.
"""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from paramiko import Channel, SSHException

from pytest_fabric.rpc.transport import UnreachableError

_INTERVALS_PER_TIMEOUT = 3  # A keepalive is sent after each idle interval.
_LOGIN_TIMEOUT_FACTOR = 4  # Bounds a login in timeouts, even if data keeps arriving.
_MAX_LOGIN_BYTES = 1 << 18  # Paramiko would buffer a banner or packet of any length.
_READ_BYTES = 1 << 16


class SshStream:
    """The socket interface that paramiko uses. It reports every error as the end of the stream."""

    _closed = True  # Paramiko reads this to decide whether to join its thread.

    def __init__(self, stream: socket.socket | Channel, timeout: float) -> None:
        self.socket = stream
        self.timeout = timeout
        self.banner = b""  # The first bytes that the peer sent.
        self.timed_out = False
        self.closed_at: float | None = None
        self.remaining_bytes: float = _MAX_LOGIN_BYTES
        self.at_eof = False  # Set before paramiko closes the channels, unlike `closed_at`.
        self._idle_intervals = 0
        self._last_seen_at = time.monotonic()
        self._ping: Callable[[], None] = lambda: None
        self._login_deadline = time.monotonic() + _LOGIN_TIMEOUT_FACTOR * timeout
        self._received, self._position = b"", 0
        self._send_lock, self._shutdown_lock = threading.Lock(), threading.Lock()
        stream.settimeout(timeout / _INTERVALS_PER_TIMEOUT)

    def enable_keepalive(self, ping: Callable[[], None]) -> None:
        """End the login deadline. The peer may now be idle as long as it replies to `ping`."""
        self._ping, self._login_deadline, self._idle_intervals = ping, math.inf, 0

    @property
    def is_suspect(self) -> bool:
        """Whether the stream is closed, or a keepalive has had no reply."""
        return self.closed_at is not None or self._idle_intervals > 1

    def is_responsive(self) -> bool:
        """Return whether the peer replies, once the reader has caught up after a local stall."""
        while (
            not self.is_suspect
            and time.monotonic() - self._last_seen_at > 2 * self.timeout / _INTERVALS_PER_TIMEOUT
        ):
            time.sleep(0.05)
        return not self.is_suspect

    def recv(self, size: int) -> bytes:
        # Paramiko reads each packet in small pieces, and a system call for each is costly.
        if self._position >= len(self._received):
            self._received, self._position = self._read(), 0
            self.at_eof = not self._received
        chunk = self._received[self._position : self._position + size]
        self._position += len(chunk)
        return chunk

    def send(self, data: bytes) -> int:
        with self._send_lock, contextlib.suppress(OSError, EOFError):
            for _ in range(_INTERVALS_PER_TIMEOUT):
                with contextlib.suppress(TimeoutError):
                    return self.socket.send(data) or -1  # A closed channel accepts 0 bytes.
            self.timed_out = True
            self.shutdown()
        return -1

    def settimeout(self, seconds: float) -> None:
        """Ignore paramiko's timeout, which would wake each idle connection every 0.1 s."""

    def shutdown(self) -> None:
        """Unblock every thread that waits on this stream. Idempotent and thread-safe."""
        with self._shutdown_lock:
            if self.closed_at is None:
                self.closed_at = time.monotonic()
                with contextlib.suppress(OSError, EOFError, SSHException):
                    self._interrupt()

    def close(self) -> None:
        """Release the socket. The reader thread calls this when it exits."""
        self.shutdown()
        with self._send_lock:
            self.socket.close()

    def get_connect_error(self) -> UnreachableError | None:
        """Return the stream's own explanation for a missing SSH banner, if it has one."""
        return None

    def describe_disconnect(self) -> str:
        if self.timed_out or self._idle_intervals > 1:
            return f"no response for {self.timeout:g} s"
        return "closed by the remote host"

    def _interrupt(self) -> None:
        if isinstance(self.socket, Channel):
            self.socket.close()
        else:
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> bytes:
        while self.closed_at is None and self.remaining_bytes > 0:
            if (
                self._idle_intervals >= _INTERVALS_PER_TIMEOUT
                or time.monotonic() > self._login_deadline
            ):
                self.timed_out = True
                break
            try:
                data = self.socket.recv(_READ_BYTES)
            except TimeoutError:
                self._idle_intervals += 1
                self._ping()
            except (OSError, EOFError):
                break
            else:
                self._idle_intervals, self._last_seen_at = 0, time.monotonic()
                self.remaining_bytes -= len(data)
                self.banner = self.banner or data[:64]
                return data
        return b""


class TunnelStream(SshStream):
    """A stream through a jump host."""

    def __init__(self, channel: Channel, jump_stream: SshStream, jump_host: str) -> None:
        super().__init__(channel, jump_stream.timeout)
        self._jump_stream, self._jump_host = jump_stream, jump_host

    def describe_disconnect(self) -> str:
        if self._jump_stream.at_eof or self._jump_stream.is_suspect:
            return f"at {self._jump_host}, {self._jump_stream.describe_disconnect()}"
        return super().describe_disconnect()


class StreamRegistry:
    """Tracks the open streams of a run, so that all can be shut down together."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._streams: WeakKeyDictionary[SshStream, None] = WeakKeyDictionary()

    def add(self, stream: SshStream) -> SshStream:
        with self._lock:
            self._streams[stream] = None
        if self.closed.is_set():
            stream.close()
        self.require_open()
        return stream

    def require_open(self) -> None:
        if self.closed.is_set():
            raise UnreachableError("the run has ended", "Run it again.", is_node_fault=False)

    def shutdown_all(self) -> None:
        self.closed.set()
        with self._lock:
            streams = list(self._streams)
        for stream in streams:  # Oldest first, since closing a tunnel can block on its jump host.
            stream.shutdown()
