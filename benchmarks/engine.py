"""Compares the built-in engine with nccl-tests on the first two nodes of a target.

    python benchmarks/engine.py TARGET /opt/nccl-tests/build

It builds nothing. Finally it sends SIGKILL, then SIGSTOP, to its own agent on the second node.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import get_args

from pytest_fabric.config.layers import locate_target
from pytest_fabric.config.loader import load_target
from pytest_fabric.core.requests import (
    Collective,
    CollectiveRequest,
    CommandRequest,
    PreflightRequest,
    ProbeRequest,
    Request,
    Response,
    SizeSweep,
)
from pytest_fabric.core.units import format_exact_size, parse_size
from pytest_fabric.hardware.probing import GPU_USAGE_SECTIONS
from pytest_fabric.hardware.snapshot import NodeSnapshot
from pytest_fabric.runner.remote_executor import RemoteExecutor
from pytest_fabric.workloads.collectives.builtin_result import parse_run_response
from pytest_fabric.workloads.collectives.parse.model import SizeResult
from pytest_fabric.workloads.idle import describe_gpu_usage

COLLECTIVES = get_args(Collective)
MAX_BUSBW_DIFFERENCE, MAX_TIME_RATIO = 0.03, 0.5
# A command's parent is a worker, whose parent is the agent.
SIGNAL_AGENT_COMMAND = "sleep 3; kill -{} $(cut -d ' ' -f 4 /proc/$PPID/stat)"


class EngineBenchmark:
    def __init__(self, file: Path) -> None:
        target = load_target(str(file))
        self.nodes = tuple(host.name for host in target.hosts[:2])
        self.group = target.get_group(self.nodes[0])
        self.cluster = RemoteExecutor(target, lambda *_: None)

    def execute_requests(self, *requests: Request) -> list[Response]:
        responses: dict[int, Response] = {}
        self.cluster.execute(
            requests, lambda request, response: responses.update({id(request): response})
        )
        return [responses[id(request)] for request in requests]

    def create_request(self, collective: Collective, size: int) -> CollectiveRequest:
        nccl, gpus = self.group.nccl, self.group.expect.gpus
        return CollectiveRequest(
            (self.nodes,),
            collective,
            SizeSweep(size, size),
            gpus.count if gpus else 1,
            nccl.env,
            nccl.iterations,
            nccl.warmup,
            rails=() if "NCCL_IB_HCA" in nccl.env else self.group.ports,
        )

    def measure_row(self, collective: Collective, size: int) -> SizeResult:
        (response,) = self.execute_requests(self.create_request(collective, size))
        run = response["runs"][0]
        log = parse_run_response(run, run["log"].splitlines())
        if not log.valid:
            sys.exit(f"{response['engine']} failed:\n{run['log'][-4000:]}")
        return log.runs[0].rows[0]

    def list_gpu_usage(self) -> list[str]:
        probes = (ProbeRequest(node, "usage", GPU_USAGE_SECTIONS) for node in self.nodes)
        snapshots = map(NodeSnapshot, self.execute_requests(*probes))
        usages = (describe_gpu_usage(gpu) for snapshot in snapshots for gpu in snapshot.gpus)
        return [usage for usage in usages if usage]

    def time_round(self, size: int) -> float:
        start_time = time.perf_counter()
        self.measure_row("all_reduce", size)
        return time.perf_counter() - start_time


@contextmanager
def prepare_benchmark(target: str, **nccl: object) -> Iterator[EngineBenchmark]:
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "benchmark.yaml"
        file.write_text(json.dumps({"extends": str(locate_target(target)), "nccl": nccl}))
        benchmark = EngineBenchmark(file)
    with closing(benchmark.cluster):
        (response,) = benchmark.execute_requests(PreflightRequest(benchmark.nodes, COLLECTIVES))
        if response.get("problems") != {}:
            sys.exit(f"{nccl['engine']} cannot run: {response.get('problems') or response}")
        yield benchmark


def compare_rounds(
    tests: EngineBenchmark, builtin: EngineBenchmark, sizes: list[int], repeats: int
) -> bool:
    """Apply the goal to the first size only: launch overhead matters less at larger sizes."""
    print(f"\nFirst built-in round, which starts its ranks: {builtin.time_round(sizes[0]):.2f} s")
    print(f"\n| all-reduce round, median of {repeats} | nccl-tests | built-in | ratio |")
    ratios: list[float] = []
    for size in sizes:
        times = [
            [benchmark.time_round(size) for benchmark in (tests, builtin)] for _ in range(repeats)
        ]
        reference, builtin_value = map(statistics.median, zip(*times, strict=True))
        ratios.append(builtin_value / reference)
        label = format_exact_size(size)
        print(f"| {label} | {reference:.2f} s | {builtin_value:.2f} s | {ratios[-1]:.2f} |")
    return ratios[0] <= MAX_TIME_RATIO


def summarize_rows(rows: Sequence[SizeResult]) -> tuple[float, str]:
    """Return the median time, which has more digits than busbw, and a table cell of busbw."""
    times = [time for row in rows for time in (row.time_us, row.time_us_in_place)]
    busbw = [busbw for row in rows for busbw in (row.busbw, row.busbw_in_place)]
    cell = f"{statistics.median(busbw):.2f} ({min(busbw):.2f} to {max(busbw):.2f})"
    return statistics.median(times), cell


def compare_bandwidth(
    tests: EngineBenchmark, builtin: EngineBenchmark, size: int, repeats: int
) -> bool:
    """Alternate between the engines. Each run gives two values: out-of-place and in-place."""
    label = format_exact_size(size)
    print(f"\n| {label}, GB/s: median (range) | nccl-tests | built-in | difference |")
    differences = []
    for collective in COLLECTIVES:
        samples = [
            [benchmark.measure_row(collective, size) for benchmark in (tests, builtin)]
            for _ in range(repeats)
        ]
        (reference_time, reference), (builtin_time, builtin_value) = map(
            summarize_rows, zip(*samples, strict=True)
        )
        differences.append(reference_time / builtin_time - 1)
        print(f"| {collective} | {reference} | {builtin_value} | {differences[-1]:+.1%} |")
    return max(map(abs, differences)) <= MAX_BUSBW_DIFFERENCE


def check_agent_loss(target: str, signal: str, size: int) -> bool:
    with prepare_benchmark(target, engine="builtin", timeout=8) as benchmark:
        benchmark.measure_row("all_reduce", size)
        signalled_node = benchmark.nodes[1]
        long_request = replace(benchmark.create_request("all_reduce", size), iterations=10**6)
        command = CommandRequest(
            signalled_node, SIGNAL_AGENT_COMMAND.format(signal), "benchmark", 0, timeout=8
        )
        error = benchmark.execute_requests(long_request, command)[0]["runs"][0].get("error", "")
    time.sleep(2)  # The driver needs time to free the GPU memory.
    with prepare_benchmark(target, engine="builtin") as benchmark:
        remaining_usage = benchmark.list_gpu_usage()
    print(f"\nSIG{signal} to the agent of {signalled_node}: {error!r}")
    print(f"Remaining GPU usage: {remaining_usage or 'none'}")
    return error.startswith(f"on {signalled_node}:") and not remaining_usage


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target")
    parser.add_argument("programs", help="the directory of all_reduce_perf on the nodes")
    parser.add_argument("--large", type=parse_size, default=2 << 30, help="for bandwidth")
    parser.add_argument("--round", type=parse_size, nargs="+", default=[2 << 30], help="for time")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with (
        prepare_benchmark(options.target, engine="nccl-tests", programs=options.programs) as tests,
        prepare_benchmark(options.target, engine="builtin") as builtin,
    ):
        goals_met = [
            compare_rounds(tests, builtin, options.round, options.repeats),
            compare_bandwidth(tests, builtin, options.large, options.repeats),
        ]
    goals_met += [
        check_agent_loss(options.target, name, options.round[0]) for name in ("KILL", "STOP")
    ]
    print("\nAll goals were met." if all(goals_met) else "\nA goal was missed.")
    return int(not all(goals_met))


if __name__ == "__main__":
    sys.exit(main())
