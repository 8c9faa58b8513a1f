"""Tests a GPU's memory, and measures HBM, H2D, D2H and P2P bandwidth with verified copies."""

import glob
import itertools
import os
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from statistics import median
from typing import Callable, List, Set

from pytest_fabric.agent.cuda import CudaDriver
from pytest_fabric.agent.gpu_benchmark import (
    ADDRESS_STEP,
    WORD_BYTES,
    GpuBenchmarkContext,
    WordPattern,
    get_process_context,
    round_down_to_power_of_two,
)
from pytest_fabric.agent.protocol import Message, NodeOperationError
from pytest_fabric.agent.sensors import GpuSensors

_TESTED_FRACTION = 0.95  # The fraction of the free memory.
_MEMORY_BYTES, _LINK_BYTES = 1 << 30, 1 << 28  # Both far larger than any cache.
_MEMORY_COPIES, _HOST_COPIES, _PEER_COPIES = 20, 4, 8  # In each round.
_ROUND_COUNT = 5
_PCIE_LINK_SENSORS = {"generation": "CurrPcieLinkGeneration", "width": "CurrPcieLinkWidth"}


def verify_memory_patterns(result: Message, spec: Message) -> None:
    """Test each bit with both values and with equal and opposite neighbors, and test aliasing."""
    context = get_process_context(spec)
    size = (
        int(context.cuda.get_free_bytes() * spec["memory_share"] * _TESTED_FRACTION)
        // WORD_BYTES
        * WORD_BYTES
    )
    with context.allocate_buffer(size) as memory:
        for step, byte in itertools.product((0, ADDRESS_STEP), (0x00, 0xFF, 0x55, 0xAA)):
            pattern = WordPattern(context.cuda, bytes([byte]) * WORD_BYTES, step)
            context.fill(memory, size, pattern)
            context.verify(memory, size, pattern)
    result.update(bytes=size, wrong=context.pop_mismatch_count())


def measure_hbm_bandwidth(result: Message, spec: Message) -> None:
    context = get_process_context(spec)
    size = min(_MEMORY_BYTES, round_down_to_power_of_two(spec["room"] / 4))
    pattern = _create_random_pattern(context)
    with context.allocate_buffer(size) as source, context.allocate_buffer(size) as copy:
        context.fill(source, size, pattern)
        rate = _measure_copy_rate(context, copy, source, size, _MEMORY_COPIES)
        context.verify(copy, size, pattern)
        # A copy reads and writes each byte, so the memory traffic is twice the copy rate.
        result.update(gbs=2 * rate, wrong=context.pop_mismatch_count())


def measure_host_bandwidth(result: Message, spec: Message) -> None:
    """Measure D2H and H2D bandwidth from each NUMA node that may be local to the GPU."""
    context = get_process_context(spec)
    size = min(_LINK_BYTES, round_down_to_power_of_two(spec["room"] / 4))
    sensors, allowed_cpus = GpuSensors(spec["gpu"]), os.sched_getaffinity(0)
    result.update(trips=[], generation=None, width=None)

    def sample_pcie_link() -> None:
        for name, sensor in _PCIE_LINK_SENSORS.items():
            result[name] = max(result[name] or 0, sensors.read(sensor) or 0) or None

    for cpus in _list_numa_cpu_sets(spec["numa"], allowed_cpus):
        os.sched_setaffinity(0, cpus)  # Linux allocates pages on the caller's NUMA node.
        result["trips"].append(_measure_round_trip(context, size, sample_pcie_link))
    os.sched_setaffinity(0, allowed_cpus)


def _list_numa_cpu_sets(numa: object, allowed_cpus: Set[int]) -> List[Set[int]]:
    """Return the CPUs of node `numa`, or of each node if it is None, as it can be in a VM."""
    nodes = glob.glob(f"/sys/devices/system/node/node{'[0-9]*' if numa is None else numa}")
    cpus = [
        {int(path.rpartition("cpu")[2]) for path in glob.glob(f"{node}/cpu[0-9]*")} & allowed_cpus
        for node in sorted(nodes)
    ]
    return [cpu_set for cpu_set in cpus if cpu_set] or [allowed_cpus]


def _measure_round_trip(
    context: GpuBenchmarkContext, size: int, on_enqueued: Callable[[], None]
) -> Message:
    pinned = context.cuda.call_for_result(c_void_p, "cuMemAllocHost_v2", c_size_t(size))
    pattern = _create_random_pattern(context)
    with context.allocate_buffer(size) as memory:
        context.fill(memory, size, pattern)
        to_host = _measure_copy_rate(context, pinned, memory, size, _HOST_COPIES, on_enqueued)
        context.fill(memory, size, context.zeros)
        to_gpu = _measure_copy_rate(context, memory, pinned, size, _HOST_COPIES, on_enqueued)
        context.verify(memory, size, pattern)
        mismatch_count = context.pop_mismatch_count()
    context.cuda.call("cuMemFreeHost", c_void_p(pinned))
    return {"to_host": to_host, "to_gpu": to_gpu, "wrong": mismatch_count}


def measure_p2p_bandwidth(result: Message, spec: Message) -> None:
    """Measure each ordered pair of GPUs in sequence; a pair without peer access gets None."""
    cuda, names = CudaDriver(spec["libraries"]), spec["names"]
    if cuda.count_devices() != len(names):
        raise NodeOperationError(f"CUDA reports {cuda.count_devices()} GPUs, expected {len(names)}")
    contexts = [GpuBenchmarkContext(cuda, index) for index in range(len(names))]
    size = min(
        _LINK_BYTES,
        *(
            round_down_to_power_of_two(context.activate().cuda.get_free_bytes() / 4)
            for context in contexts
        ),
    )
    pairs = list(itertools.permutations(contexts, 2))
    accessible_pairs = [pair for pair in pairs if _enable_peer_access(*pair)]
    for pair in pairs:
        copy = _measure_peer_copy(*pair, size) if pair in accessible_pairs else None
        result.setdefault(names[pair[0].index], {})[names[pair[1].index]] = copy


def _enable_peer_access(sender: GpuBenchmarkContext, receiver: GpuBenchmarkContext) -> bool:
    """Return whether peer access was enabled. Without it, CUDA silently copies via the host."""
    cuda = sender.activate().cuda
    devices = [
        cuda.call_for_result(c_int, "cuDeviceGet", context.index) for context in (sender, receiver)
    ]
    if not cuda.call_for_result(c_int, "cuDeviceCanAccessPeer", *devices):
        return False
    with suppress(NodeOperationError):  # Over PCIe, a GPU supports at most eight peers.
        cuda.call("cuCtxEnablePeerAccess", receiver.context, 0)
        return True
    return False


def _measure_peer_copy(
    sender: GpuBenchmarkContext, receiver: GpuBenchmarkContext, size: int
) -> Message:
    table = os.urandom(WORD_BYTES)
    with receiver.activate().allocate_buffer(size) as copy:
        with sender.activate().allocate_buffer(size) as source:
            sender.fill(source, size, WordPattern(sender.cuda, table, ADDRESS_STEP))
            rate = _measure_copy_rate(sender, copy, source, size, _PEER_COPIES)
        receiver.activate().verify(copy, size, WordPattern(receiver.cuda, table, ADDRESS_STEP))
        return {"gbs": rate, "wrong": receiver.pop_mismatch_count()}


def _create_random_pattern(context: GpuBenchmarkContext) -> WordPattern:
    """Return a random pattern, so that stale data from a previous copy fails verification."""
    return WordPattern(context.cuda, os.urandom(WORD_BYTES), ADDRESS_STEP)


def _measure_copy_rate(
    context: GpuBenchmarkContext,
    destination: int,
    source: int,
    size: int,
    copy_count: int,
    on_enqueued: Callable[[], None] = lambda: None,
) -> float:
    """Return the GB/s of the median round, after a warm-up round for the link and the clocks."""

    def enqueue_copies() -> None:
        for _ in range(copy_count):
            context.cuda.call(
                "cuMemcpyAsync", c_void_p(destination), c_void_p(source), c_size_t(size), None
            )

    def time_round() -> float:
        context.enqueue_timed(enqueue_copies)
        on_enqueued()
        return context.pop_elapsed_seconds()

    enqueue_copies()
    return round(copy_count * size / median(time_round() for _ in range(_ROUND_COUNT)) / 1e9, 2)
