"""Benchmarks the overhead of pytest and the plugin on simulated nodes."""

from collections.abc import Iterator
from functools import cache

from benchmarks.timing import (
    QUICK,
    BenchmarkRow,
    BenchmarkRunner,
    TimedRun,
    format_node_list,
    measure_medians,
)

FAULTS = ("driver-old", "rdma-port-slow", "ecc-errors", "gpu-hot", "disk-full")
SLOW_TEST = "import time\ndef test_slow(node): time.sleep(0.5)\n"


@cache
def run_healthy(runner: BenchmarkRunner, nodes: int) -> TimedRun:
    return runner.simulate(nodes, QUICK)


def build_fault_options(nodes: str) -> list[str]:
    return [f"--fabric-fault={fault}@{nodes}" for fault in FAULTS]


def benchmark_first_run(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    plugin_run, bare = measure_medians(
        3, lambda: runner.simulate(4), lambda: runner.run_bare_pytest(1)
    )
    overhead = plugin_run.seconds - bare.seconds
    yield BenchmarkRow(
        "the first run: 4 simulated nodes, with load",
        str(plugin_run),
        f"one empty test: {bare}",
        f"{overhead:.2f} s more; at most 1 s",
        overhead <= 1,
    )


def benchmark_no_target(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    plugin_run, bare = measure_medians(
        runner.scale_size(11),
        lambda: runner.run_bare_pytest(1, "-p", "pytest_fabric.plugin"),
        lambda: runner.run_bare_pytest(1),
    )
    overhead = 1000 * (plugin_run.seconds - bare.seconds)
    yield BenchmarkRow(
        "`pytest` without `--target`",
        f"{1000 * plugin_run.seconds:.0f} ms",
        f"plugin disabled: {1000 * bare.seconds:.0f} ms",
        f"{overhead:+.0f} ms; at most 20 ms more",
        overhead <= 20,
    )


def benchmark_large_cluster(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    nodes = runner.scale_size(1024)
    plugin_run = run_healthy(runner, nodes)
    bare = runner.run_bare_pytest(plugin_run.test_count)
    ratio = plugin_run.seconds / bare.seconds
    yield BenchmarkRow(
        f"{nodes:,} simulated nodes, `quick`, all reports",
        str(plugin_run),
        f"{plugin_run.test_count:,} empty tests: {bare}",
        f"{ratio:.2f}x; at most 2x, under 1 GB",
        ratio <= 2 and plugin_run.megabytes < 1000,
    )
    failing = runner.simulate(nodes, QUICK, *build_fault_options(format_node_list(nodes)), status=1)
    # The verdict is one more failure.
    failures = (failing.directory / "junit.xml").read_text().count("<failure") - 1
    if failures < nodes * len(FAULTS):
        raise RuntimeError(f"only {failures} checks failed on {nodes} nodes")
    ratio, lines = failing.seconds / plugin_run.seconds, failing.output.count("\n")
    yield BenchmarkRow(
        f"the same, every node failing {len(FAULTS)} checks",
        f"{failing}, {lines} lines",
        "the healthy run",
        f"{ratio:.2f}x; at most 1.5x, under 150 lines",
        ratio <= 1.5 and lines < 150,
    )


def benchmark_scaling(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    small_size, large_size = runner.scale_size(512), runner.scale_size(4096)
    small, big = run_healthy(runner, small_size), run_healthy(runner, large_size)
    time_ratio, memory_ratio = big.seconds / small.seconds, big.megabytes / small.megabytes
    yield BenchmarkRow(
        f"{large_size:,} simulated nodes, `quick`",
        str(big),
        f"{small_size} nodes: {small}",
        f"{time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory; at most 9x",
        max(time_ratio, memory_ratio) <= 9,
    )


def benchmark_workers(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    nodes, site = runner.scale_size(32), runner.directory / "test_site.py"
    site.write_text(SLOW_TEST)
    serial = runner.simulate(nodes, QUICK, site)
    parallel = runner.simulate(nodes, QUICK, site, "-n4")
    journal = (parallel.directory / "evidence/journal.jsonl").read_text()
    probes = journal.count('"kind":"probe"')
    yield BenchmarkRow(
        f"`-n4`: a site's test that waits 0.5 s on each of {nodes} nodes",
        f"{parallel.seconds:.2f} s, {probes} probes in the journal",
        f"without `-n`: {serial.seconds:.2f} s",
        "faster, and one probe for each node",
        parallel.seconds < serial.seconds and probes == nodes,
    )
