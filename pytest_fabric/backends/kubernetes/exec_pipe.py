"""A pipe to a process in a pod. The first byte of each WebSocket message is its stream id."""

import json
import re
import select
import socket
import ssl
import threading
from contextlib import suppress

import websocket

from pytest_fabric.rpc.transport import CONNECTION_LOST, MAX_UNFRAMED_BYTES, OUTPUT_LIMIT_EXCEEDED

_STDIN, _STDOUT, _STDERR, _STATUS = (bytes([number]) for number in range(4))
_MESSAGE_BYTES = 32 << 10
# Matches through the process id, which would keep equal errors from being folded.
_RUNTIME_ERROR_PREFIX = re.compile(r'^.*"[0-9a-f]{64}": ')


class ExecPipe:
    def __init__(self, connection: websocket.WebSocket) -> None:
        assert connection.sock is not None
        self._connection = connection
        self._socket = connection.sock
        self._tls_lock = threading.Lock()  # A TLS socket cannot read and write concurrently.
        self._stderr_tail = b""
        self._stderr_byte_count = 0
        self._close_reason = f"{CONNECTION_LOST}: the API server or the kubelet closed it"

    def send(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), _MESSAGE_BYTES):
                with self._tls_lock:
                    self._connection.send_binary(_STDIN + data[start : start + _MESSAGE_BYTES])
        except websocket.WebSocketException as error:
            raise BrokenPipeError from error

    def receive(self) -> bytes:
        with suppress(websocket.WebSocketException, OSError, ValueError):
            while (message := self._read_message()) is not None:
                stream, data = message[:1], message[1:]
                if stream == _STDOUT and data:
                    return data
                if stream == _STATUS and data:
                    self._close_reason = _RUNTIME_ERROR_PREFIX.sub(
                        "", str(json.loads(data).get("message", ""))
                    )
                if stream == _STDERR:
                    self._stderr_byte_count += len(data)
                    self._stderr_tail = (self._stderr_tail + data)[-2000:]
                if self._stderr_byte_count > MAX_UNFRAMED_BYTES:
                    self._stderr_tail, self._close_reason = (
                        b"",
                        f"{OUTPUT_LIMIT_EXCEEDED} on stderr",
                    )
                    break
        self.close()
        with self._tls_lock:
            self._socket.close()
        return b""

    def read_stderr_tail(self) -> str:
        return f"{self._stderr_tail.decode(errors='replace')} {self._close_reason}".strip()

    def close(self) -> None:
        with suppress(OSError):  # Bypass TLS, to wake a thread that is blocked in it.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _read_message(self) -> bytes | None:
        if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
            readable = select.poll()
            readable.register(self._socket, select.POLLIN)
            readable.poll()
        with self._tls_lock:
            opcode, data = self._connection.recv_data(control_frame=True)
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            return None
        return bytes(data) if opcode == websocket.ABNF.OPCODE_BINARY else b""
