"""Multiplexes pipes to all nodes of a job step over srun's single stdin and stdout.

srun copies its stdin to every task, and interleaves their output by line. Each line, in both
directions, is therefore `NODE CHANNEL VERB BASE64`. Data for many nodes is broadcast once and
cached. This file is sent on its own, so it imports only the standard library.
"""

import base64
import json
import os
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Dict, List

PREFIX = b"@slurm-relay@"
BROADCAST_ADDRESS = b"*"
MAX_CHUNK_BYTES = 600  # slurmstepd splits lines at 1,024 bytes.
_WRITE_LOCK = threading.Lock()


def encode_line(node: bytes, channel: bytes, verb: bytes, data: bytes = b"") -> bytes:
    return b" ".join((node, channel, verb, base64.b64encode(data))) + b"\n"


class RelayChannel:
    """The pipes of one program. Its input is queued, so that it cannot block other channels."""

    def __init__(self, node: bytes, channel_id: bytes, argv: List[str]) -> None:
        self.node = node
        self.channel_id = channel_id
        self.input_queue: Any = queue.Queue()
        self.is_open = True
        threading.Thread(target=self.run, args=(argv,)).start()

    def send(self, verb: bytes, data: bytes = b"") -> None:
        with _WRITE_LOCK, suppress(OSError):
            os.write(1, PREFIX + encode_line(self.node, self.channel_id, verb, data))

    def run(self, argv: List[str]) -> None:
        pipe = subprocess.PIPE
        try:
            process: Any = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            self.send(b"end", str(error).encode()[-MAX_CHUNK_BYTES:])
            return
        stderr_tail = bytearray()

        def read_stderr() -> None:
            for chunk in iter(lambda: process.stderr.read1(MAX_CHUNK_BYTES), b""):
                stderr_tail[:] = (stderr_tail + chunk)[-MAX_CHUNK_BYTES:]

        stderr_reader = threading.Thread(target=read_stderr, daemon=True)
        stderr_reader.start()
        threading.Thread(target=self.forward_input, args=(process.stdin,), daemon=True).start()
        for data in iter(lambda: process.stdout.read1(MAX_CHUNK_BYTES), b""):
            if not self.is_open:  # Unwanted output would use up the bandwidth of all nodes.
                process.stdout.close()
                break
            self.send(b"data", data)
        stderr_reader.join(1)
        self.send(b"end", bytes(stderr_tail))

    def forward_input(self, stdin: Any) -> None:
        with suppress(OSError), stdin:
            for data in iter(self.input_queue.get, None):
                stdin.write(data)
                stdin.flush()


def relay() -> None:
    node_name = os.environ["SLURMD_NODENAME"].encode()
    channels: Dict[bytes, RelayChannel] = {}
    cached_chunks: Dict[bytes, bytes] = {}
    os.write(1, b"\n" + PREFIX + encode_line(node_name, b"0", b"ready"))
    try:
        for line in sys.stdin.buffer:
            if not line.startswith((node_name + b" ", BROADCAST_ADDRESS + b" ")):
                continue
            _, channel_id, verb, text = line.split(b" ")
            data = base64.b64decode(text)
            if verb == b"goodbye":
                return
            if verb == b"keep":
                cached_chunks[channel_id] = data
            elif verb == b"open":
                channels[channel_id] = RelayChannel(
                    node_name, channel_id, json.loads(data.decode())
                )
            elif verb == b"close":
                channels[channel_id].is_open = False
                channels[channel_id].input_queue.put(None)
            else:
                channels[channel_id].input_queue.put(
                    cached_chunks[data] if verb == b"kept" else data
                )
    finally:
        for channel in channels.values():
            channel.input_queue.put(None)
