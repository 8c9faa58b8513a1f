"""Records when a node was unreachable, and when the controller itself was paused."""

import threading
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Literal

from pytest_fabric.core.requests import Response

_TICK_SECONDS = 0.5
_MIN_STALL_SECONDS = 5  # A shorter delay is ordinary scheduling or network latency.


@dataclass
class _OutageRecord:
    cause: Literal["unreachable", "delayed", "paused"]
    start: float
    confirmed_until: float  # It certainly lasted until this time.
    end: float | None = None


class OutageMonitor:
    """Collects outages from the time of `start` on. All methods are thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._last_tick: float | None = None
        self._pauses: list[_OutageRecord] = []
        self._outages_by_node: dict[str, list[_OutageRecord]] = defaultdict(list)

    def start(self) -> None:
        with self._lock:
            if self._last_tick is None:
                self._last_tick = time.time()
                threading.Thread(target=self._watch_clock, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def record_response(
        self, node: str, response: Response, *, attempt_time: float | None = None
    ) -> None:
        """Update the outages of `node` from a `response` that has just arrived.

        `attempt_time` is when a new connection was attempted, if `response` is from one.
        """
        with self._lock:
            if self._last_tick is None:
                return
            now, outages = self._record_tick(), self._outages_by_node[node]
            current = outages[-1] if outages and outages[-1].end is None else None
            if "clock" not in response:
                if current is None:
                    outages.append(_OutageRecord("unreachable", now, now))
                elif attempt_time is not None:
                    current.confirmed_until = attempt_time
                return
            sent, node_start, node_end, received = response["clock"]
            delay_start = sent + (node_end - node_start)
            if current:
                current.end = sent
            elif received - delay_start > _MIN_STALL_SECONDS and not self._has_paused_since(
                delay_start
            ):
                outages.append(_OutageRecord("delayed", delay_start, received, received))

    def list_outages(self, node: str) -> list[Response]:
        """Return all outages of `node` so far, and the controller's pauses, as JSON."""
        with self._lock:
            return [asdict(outage) for outage in (*self._outages_by_node[node], *self._pauses)]

    def _has_paused_since(self, start: float) -> bool:
        return any(pause.confirmed_until > start for pause in self._pauses)

    def _watch_clock(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                self._record_tick()

    def _record_tick(self) -> float:
        """Record a pause if the previous tick is too long ago. Return the current time."""
        now = time.time()  # The monotonic clock stops while the machine is suspended.
        if self._last_tick is not None and now - self._last_tick > _MIN_STALL_SECONDS:
            self._pauses.append(_OutageRecord("paused", self._last_tick, now, now))
        self._last_tick = now
        return now
