"""Waits until fake_perf.c hangs mid-run, so that a test can inject a fault at that point."""

import signal
import time
from contextlib import suppress
from pathlib import Path

from tests.lab.common import wait_until
from tests.lab.software import PROGRAMS


def _count_hung_ranks(program):
    """Count the processes of `program` that ignore SIGTERM, as a rank does once it hangs."""
    time.sleep(0.1)
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "exe").samefile(program):
                ignored = (process / "status").read_text().partition("SigIgn:")[2].split()[0]
                count += int(ignored, 16) >> (signal.SIGTERM - 1) & 1
    return count


def wait_for_hang(root, controller, rank_count=8):
    """Wait until `rank_count` ranks hang on the node at `root`, while `controller` runs."""
    program = root / PROGRAMS / "all_reduce_perf"
    wait_until(
        lambda: _count_hung_ranks(program) == rank_count or controller.poll() is not None,
        "a hang",
        300,
    )
    assert controller.poll() is None, controller.communicate()[0]
