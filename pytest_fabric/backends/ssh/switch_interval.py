"""Raises the interpreter's thread switch interval while many SSH connections are open.

A thread that waits for the GIL wakes once in each switch interval. At the default of 5 ms, a few
thousand such threads leave no CPU time for the one that holds it.
"""

import sys
import threading
from typing import ClassVar

_SECONDS_PER_THREAD = 100e-6


class SwitchIntervalOverride:
    """One transport's minimum for the process-wide interval. The largest minimum applies."""

    _lock: ClassVar = threading.Lock()
    _minimum_seconds: ClassVar[dict["SwitchIntervalOverride", float]] = {}
    _original_seconds: ClassVar[float]

    def __init__(self) -> None:
        self._is_restored = False

    def scale_to(self, thread_count: int) -> None:
        """Raise the interval as far as `thread_count` threads need. No effect after `restore`."""
        with self._lock:
            if self._is_restored:
                return
            if not self._minimum_seconds:
                SwitchIntervalOverride._original_seconds = sys.getswitchinterval()
            self._minimum_seconds[self] = thread_count * _SECONDS_PER_THREAD
            self._apply()

    def restore(self) -> None:
        """Withdraw this minimum. Withdrawing the last one restores the original interval."""
        with self._lock:
            self._is_restored = True
            if self._minimum_seconds.pop(self, None) is not None:
                self._apply()

    def _apply(self) -> None:
        seconds = max([self._original_seconds, *self._minimum_seconds.values()])
        sys.setswitchinterval(seconds + 1e-7)  # CPython truncates to whole microseconds.
