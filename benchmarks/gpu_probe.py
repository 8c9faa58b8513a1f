"""Benchmarks the initial probe on this machine's GPUs against nvidia-smi."""

import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.timing import BenchmarkRow, BenchmarkRunner, BenchmarkSkippedError
from pytest_fabric.backends.local.transport import LocalTransport
from pytest_fabric.config.loader import load_target
from pytest_fabric.config.target import Target
from pytest_fabric.hardware.probing import Sections, build_initial_sections
from pytest_fabric.rpc.pool import AgentPool

REPEATS = 15


def benchmark_probe(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    if not shutil.which("nvidia-smi"):
        raise BenchmarkSkippedError("needs a GPU and nvidia-smi")
    target = load_target("local")
    all_sections = build_initial_sections(target.default_group)
    rounds = [
        (
            runner.time_command("nvidia-smi", "-q", "-x").seconds,
            _time_probe(target, all_sections),
            _time_probe(target, {"nvml": all_sections["nvml"]}),
        )
        for _ in range(REPEATS)
    ]
    nvidia_smi_ms, probe_ms, nvml_ms = (
        1000 * statistics.median(samples) for samples in zip(*rounds, strict=True)
    )
    name = runner.time_command("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").output
    yield BenchmarkRow(
        f"the probe on {len(name.splitlines())} x {name.splitlines()[0]}, with Python start-up",
        f"{probe_ms:.0f} ms; NVML only {nvml_ms:.0f} ms",
        f"`nvidia-smi -q -x`: {nvidia_smi_ms:.0f} ms",
        f"{probe_ms / nvidia_smi_ms:.2f}x; no slower",
        probe_ms <= nvidia_smi_ms,
    )


def _time_probe(target: Target, sections: Sections) -> float:
    with closing(AgentPool(LocalTransport(None), target.hosts, target.settings.access)) as agents:
        start_time = time.perf_counter()
        response = agents.probe(target.nodes[0], sections)
        seconds = time.perf_counter() - start_time
    if not response.get("nvml", {}).get("found", {}).get("gpus"):
        raise RuntimeError(f"the probe read no GPU: {response.get('nvml', response)}")
    return seconds
