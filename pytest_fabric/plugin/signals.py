"""Ctrl-C, SIGTERM and SIGHUP end the checks, but never the clean-up or the reports."""

import os
import signal
import threading
import time
from contextlib import ExitStack, suppress

_DEBOUNCE_SECONDS = 2  # `timeout` and a closing terminal each send their signal twice.
_CLEANUP_MESSAGE = b"\nCleaning up and writing the reports. Ctrl-\\ ends the run without them.\n"


class SignalHandler:
    def __init__(self) -> None:
        self.first_signal = ""  # Such as "SIGTERM".
        self.finishing = False
        self._ignore_until = 0.0

    def listen(self, until: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # nohup must keep its effect.
            if signal.getsignal(stop) in (signal.SIG_DFL, signal.default_int_handler):
                until.callback(signal.signal, stop, signal.signal(stop, self._handle_signal))

    def _handle_signal(self, number: int, _frame: object) -> None:
        self.first_signal = self.first_signal or signal.Signals(number).name
        if not self.finishing and time.monotonic() > self._ignore_until:
            self._ignore_until = time.monotonic() + _DEBOUNCE_SECONDS
            raise KeyboardInterrupt
        with suppress(OSError):
            os.write(2, _CLEANUP_MESSAGE)
