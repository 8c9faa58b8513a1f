"""Runs a command in a subprocess, and measures its time and memory."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

PYTEST = (sys.executable, "-m", "pytest", "-p", "no:hypothesispytest")
# A large run's test ids would stay in pytest's cache, and slow every later run.
PYTEST += ("-p", "no:pytest11.testinfra", "--cache-clear")
COMMAND = (Path(sys.executable).with_name("pytest-fabric"),)
QUICK = "--fabric-level=quick"
# A separate small process, because Linux includes the parent's memory in a child's peak RSS.
_TIMER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, wait_status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds = time.perf_counter() - start_time
with open(sys.argv[1], "w") as file:
    print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=file)
sys.exit(os.waitstatus_to_exitcode(wait_status))
"""


class BenchmarkSkippedError(Exception):
    """This machine lacks a prerequisite of the benchmark."""


class BenchmarkRow(NamedTuple):
    description: str
    measured: str
    baseline: str = ""
    goal: str = ""
    met: bool | None = None


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float  # Includes the children that the command waited for, but no remote host.
    megabytes: float  # The peak RSS of the largest process.
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s CPU, {self.megabytes:.0f} MB)"


@dataclass(frozen=True)
class TimedRun(Timing):
    directory: Path

    @property
    def test_count(self) -> int:
        """The number of test cases in junit.xml, excluding the one for the verdict."""
        return (self.directory / "junit.xml").read_text().count("<testcase ") - 1


class BenchmarkRunner:
    """Runs commands in `directory`. `tiny` reduces every size, for a smoke test."""

    def __init__(self, directory: Path, tiny: bool) -> None:
        self.directory, self.tiny = directory, tiny
        self._run_numbers = count()
        # As after an installation, Python compiles each file only once.
        self._env = {**os.environ, "COLUMNS": "120", "PYTHONPYCACHEPREFIX": f"{directory}/compiled"}
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)

    def scale_size(self, full_size: int) -> int:
        return max(2, full_size // 64) if self.tiny else full_size

    def time_command(
        self, *command: object, status: int = 0, stdin: Path = Path(os.devnull)
    ) -> Timing:
        arguments, usage_path = list(map(str, command)), self.directory / "usage"
        with stdin.open() as stdin_file:
            result = subprocess.run(
                [sys.executable, "-ISc", _TIMER_SCRIPT, usage_path, *arguments],
                cwd=self.directory,
                env=self._env,
                stdin=stdin_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        if result.returncode != status:
            raise RuntimeError(
                f"{arguments} exited with {result.returncode}:\n{result.stdout[-3000:]}"
            )
        seconds, cpu_seconds, megabytes = map(float, usage_path.read_text().split())
        return Timing(seconds, cpu_seconds, megabytes, result.stdout)

    def run_plugin(
        self, *options: object, status: int = 0, command_prefix: Sequence[object] = ()
    ) -> TimedRun:
        directory = self.directory / f"run{next(self._run_numbers)}"
        timing = self.time_command(
            *command_prefix, *PYTEST, f"--fabric-report={directory}", *options, status=status
        )
        return TimedRun(**vars(timing), directory=directory)

    def simulate(self, node_count: int, *options: object, status: int = 0) -> TimedRun:
        cluster = (
            "--target=crusoe-a100",
            "--fabric-simulate",
            f"--fabric-nodes={format_node_list(node_count)}",
        )
        return self.run_plugin(*cluster, *options, status=status)

    def run_bare_pytest(self, test_count: int, *options: str) -> Timing:
        """Time `test_count` empty tests. The plugin is disabled unless `options` are given."""
        file = self.directory / f"test_empty_{test_count}.py"
        if not file.exists():
            mark = f"@pytest.mark.parametrize('number', range({test_count}))"
            file.write_text(f"import pytest\n{mark}\ndef test_empty(number): pass\n")
        return self.time_command(*PYTEST, *(options or ("-p", "no:pytest_fabric.plugin")), file)


def format_node_list(node_count: int) -> str:
    return f"gpu[0001-{node_count:04}]"


def measure_medians(repeats: int, *jobs: Callable[[], Timing]) -> list[Timing]:
    """Return the median timing of each job. Jobs alternate, so that noise affects all equally."""
    rounds = [[job() for job in jobs] for _ in range(repeats)]
    median_timings = []
    for timings in zip(*rounds, strict=True):
        by_seconds = {timing.seconds: timing for timing in timings}
        median_timings.append(by_seconds[statistics.median_low(by_seconds)])
    return median_timings
