"""Limits concurrent logins, without letting unresponsive nodes block the others."""

import contextlib
import threading
import time
from collections.abc import Iterator

from pytest_fabric.backends.ssh.switch_interval import SwitchIntervalOverride

MAX_CONCURRENT_LOGINS = 64


class ConnectionLimiter:
    """A login holds a slot until it ends, or until its lease of controller idle time expires.

    A busy controller therefore admits no more logins. An idle one is waiting for nodes that may be
    down, and the leases are short enough to admit all logins within `admission_seconds`.
    """

    def __init__(self, admission_seconds: float) -> None:
        self._admission_seconds = admission_seconds
        self._queue_lock = threading.Lock()  # Only the first waiter polls the slots.
        self._changed = threading.Condition()
        self._acquired_at: dict[object, float] = {}
        self._pending_count = self._peak_pending_count = 0
        self._switch_interval = SwitchIntervalOverride()

    @contextlib.contextmanager
    def acquire_slot(self) -> Iterator[None]:
        token = object()
        with self._changed:
            self._pending_count += 1
            self._peak_pending_count = max(self._peak_pending_count, self._pending_count)
            self._switch_interval.scale_to(self._peak_pending_count)
        try:
            with self._queue_lock, self._changed:
                self._wait_for_slot()
                self._acquired_at[token] = _get_idle_seconds()
            yield
        finally:
            with self._changed:
                self._pending_count -= 1
                self._acquired_at.pop(token, None)
                self._changed.notify()

    def close(self) -> None:
        self._switch_interval.restore()

    def _wait_for_slot(self) -> None:
        while len(self._acquired_at) >= MAX_CONCURRENT_LOGINS:
            lease_seconds = (
                self._admission_seconds * MAX_CONCURRENT_LOGINS / self._peak_pending_count
            )
            oldest, acquired_at = next(iter(self._acquired_at.items()))
            remaining_seconds = acquired_at + lease_seconds - _get_idle_seconds()
            if remaining_seconds <= 0:
                del self._acquired_at[oldest]
            else:
                self._changed.wait(min(max(remaining_seconds, 0.01), 0.1))


def _get_idle_seconds() -> float:
    """Return a clock that does not advance while this process uses the CPU."""
    return time.monotonic() - time.process_time()
