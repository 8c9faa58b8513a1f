"""Manages a node's ranks of the built-in engine: one process per GPU, with one environment."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Dict, List, Set

from pytest_fabric.agent.commands import SendOutput
from pytest_fabric.agent.protocol import Message, NodeOperationError
from pytest_fabric.agent.subprocess_worker import SubprocessWorker

_PRINTED_ONCE = re.compile(r" NCCL INFO (NET/\w+ ?:? \w+|P2P plugin|NCCL version|\w+ set by)")
# Per-communicator lines. At startup they come from rank._pin_plugins, not from a measurement.
_PER_COMMUNICATOR = re.compile(
    r" NCCL INFO (.*\bcomm 0x|Using network |Channel \d|Trees |Ring \d|Tree \d|MNNVL |Connected "
    r"|Init timings|\d+ coll channels)"
)
_INFO = " NCCL INFO "
_LOG_LIMIT_BYTES = 16 << 20  # The limit for one rank and one request.
_GRACE_SECONDS = 3  # After one rank fails, the other ranks have this long to respond.


def probe_libraries(result: Message, spec: Message) -> None:
    """Read the probe section that describes the libraries that a rank would load."""
    process = SubprocessWorker({}, spec["prelude"])
    result.update(process.call("rank.probe_libraries", spec, spec["timeout"]))
    process.terminate()


class _RankProcess:
    def __init__(self, prelude: str) -> None:
        self.process = SubprocessWorker({}, prelude)
        self.gpu_uuid = ""
        self._previous_lines: Dict[str, List[str]] = {}
        self._current_lines: Dict[str, List[str]] = {}
        # A plugin lists its devices only when it is loaded, in a format of its own.
        self._startup_lines: List[str] = []
        self._recent_messages: Set[str] = set()

    def call(self, function: str, spec: Message, send: SendOutput) -> Message:
        partial_line, remaining_bytes = "", _LOG_LIMIT_BYTES
        is_startup = not self.gpu_uuid

        def handle_output(text: str) -> None:
            nonlocal partial_line, remaining_bytes
            remaining_bytes -= len(text)
            if remaining_bytes < 0:
                self.process.kill()
                return
            *lines, partial_line = (partial_line + text).split("\n")
            if is_startup:
                lines = [line for line in lines if not _PER_COMMUNICATOR.search(line)]
            for line in lines:
                self._recent_messages.add(line.partition(_INFO)[2])
                match = _PRINTED_ONCE.search(line)
                if is_startup and _INFO in line:
                    self._startup_lines.append(line)
                elif match:
                    self._current_lines.setdefault(match.group(1), []).append(line + "\n")
            send(stream="stderr", text="".join(line + "\n" for line in lines))

        response = self.process.call(function, spec, spec["timeout"], handle_output)
        if partial_line:
            send(stream="stderr", text=partial_line + "\n")
        if remaining_bytes < 0:
            return {"found": {}, "error": f"output exceeded {_LOG_LIMIT_BYTES >> 20} MiB"}
        return response

    def pop_carried_over_lines(self) -> str:
        """Return the lines that NCCL logs once per process and this measurement did not repeat."""
        lines = [
            line + "\n"
            for line in self._startup_lines
            if line.partition(_INFO)[2] not in self._recent_messages
        ]
        lines += [
            line
            for kind in self._previous_lines
            if kind not in self._current_lines
            for line in self._previous_lines[kind]
        ]
        self._previous_lines.update(self._current_lines)
        self._current_lines, self._recent_messages = {}, set()
        return "".join(lines)


class NodeRanks:
    def __init__(self) -> None:
        self._ranks: List[_RankProcess] = []
        self._terminated = threading.Event()

    def handle_request(self, request: Message, send: SendOutput) -> Message:
        if request["do"] == "initialize_ranks":
            return self._initialize_ranks(request, send)
        if request["do"] == "measure":
            responses = self._call_all_ranks("rank.measure", request, send)
            return {
                "ranks": responses,
                "carried_over": "".join(rank.pop_carried_over_lines() for rank in self._ranks),
            }
        if request["do"] == "terminate_ranks":
            self._terminate_ranks()
        return {"gpus": [rank.gpu_uuid for rank in self._ranks if rank.process.is_alive]}

    def _initialize_ranks(self, request: Message, send: SendOutput) -> Message:
        if not (self._ranks and all(rank.process.is_alive for rank in self._ranks)):
            self._terminate_ranks()
            self._ranks = [_RankProcess(request["prelude"]) for _ in range(request["gpus"])]
            self._terminated.clear()
        responses = self._call_all_ranks("rank.initialize", request, send)
        for rank, response in zip(self._ranks, responses):
            rank.gpu_uuid = response["found"].get("uuid", "")
        return {"ranks": responses}

    def _call_all_ranks(self, function: str, request: Message, send: SendOutput) -> List[Message]:
        """Call `function` in every rank. A rank that the agent terminates is marked "aborted"."""
        if not self._ranks:
            raise NodeOperationError("the ranks were terminated externally")
        abort_timer = threading.Timer(_GRACE_SECONDS, self._terminate_ranks)
        first_failure = threading.Lock()

        def call_rank(index: int) -> Message:
            response = self._ranks[index].call(function, {**request, "index": index}, send)
            if "error" in response and self._terminated.is_set():
                return {"found": {}, "error": "aborted", "aborted": True}
            if (
                "error" in response
                and not response.get("late")
                and first_failure.acquire(blocking=False)
            ):
                abort_timer.start()
            return response

        with ThreadPoolExecutor(len(self._ranks)) as executor:
            responses = list(executor.map(call_rank, range(len(self._ranks))))
        abort_timer.cancel()
        return responses

    def _terminate_ranks(self) -> None:
        self._terminated.set()
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.terminate()
