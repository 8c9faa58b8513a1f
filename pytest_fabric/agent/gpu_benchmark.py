"""The parts that all GPU benchmarks share: test patterns, their verification, and event timing."""

from contextlib import contextmanager
from ctypes import c_float, c_uint64, c_void_p
from functools import lru_cache
from typing import Callable, Iterator, List, Sequence

from pytest_fabric.agent import kernels
from pytest_fabric.agent.cuda import CudaDriver
from pytest_fabric.agent.protocol import Message

WORD_BYTES = 8
ADDRESS_STEP = 0x9E3779B97F4A7C15  # An odd step gives each word of a pattern its own value.


class WordPattern:
    """A pattern that repeats `table`, with each word XORed with its index times `step`."""

    def __init__(self, cuda: CudaDriver, table: bytes, step: int = 0) -> None:
        address = cuda.allocate(len(table))
        cuda.write(address, table)
        self.arguments = (address, len(table) // WORD_BYTES, step)


class GpuBenchmarkContext:
    def __init__(self, cuda: CudaDriver, index: int = 0) -> None:
        self.cuda = cuda
        self.index = index
        self.context = cuda.set_device(index)
        self._kernels = cuda.load_kernels(kernels.PATTERN_PTX, "fill", "verify")
        self._mismatch_counter = cuda.allocate(WORD_BYTES)
        cuda.write(self._mismatch_counter, bytes(WORD_BYTES))
        self.zeros = WordPattern(cuda, bytes(WORD_BYTES))
        self._events: List[c_void_p] = []
        self._recorded_count = 0

    def activate(self) -> "GpuBenchmarkContext":
        self.cuda.set_device(self.index)
        return self

    @contextmanager
    def allocate_buffer(self, size: int) -> Iterator[int]:
        address = self.cuda.allocate(size)
        yield address
        self.cuda.free(address)  # After an exception the process exits, which frees the buffer.

    def fill(self, address: int, size: int, pattern: WordPattern) -> None:
        self._launch_word_kernel("fill", address, size, pattern)

    def verify(self, address: int, size: int, pattern: WordPattern) -> None:
        """Enqueue a comparison with `pattern`; `pop_mismatch_count` returns the result."""
        self._launch_word_kernel("verify", address, size, pattern)

    def pop_mismatch_count(self) -> int:
        """Return the number of mismatched words since the last call."""
        self.cuda.synchronize()
        count = int.from_bytes(self.cuda.read(self._mismatch_counter, WORD_BYTES), "little")
        self.cuda.write(self._mismatch_counter, bytes(WORD_BYTES))
        return count

    def enqueue_timed(self, enqueue_work: Callable[[], None]) -> None:
        """Call `enqueue_work` between two CUDA events."""
        self._record_event()
        enqueue_work()
        self._record_event()

    def pop_elapsed_seconds(self) -> float:
        """Return the total GPU time of all `enqueue_timed` work since the last call."""
        self.cuda.synchronize()
        events, self._recorded_count = self._events[: self._recorded_count], 0
        spans = zip(events[::2], events[1::2])
        milliseconds = sum(
            self.cuda.call_for_result(c_float, "cuEventElapsedTime", *span) for span in spans
        )
        return float(milliseconds / 1000)

    def _record_event(self) -> None:
        if self._recorded_count == len(self._events):
            self._events.append(c_void_p(self.cuda.call_for_result(c_void_p, "cuEventCreate", 0)))
        self.cuda.call("cuEventRecord", self._events[self._recorded_count], None)
        self._recorded_count += 1

    def _launch_word_kernel(
        self, kernel: str, address: int, size: int, pattern: WordPattern
    ) -> None:
        arguments = (address, size // WORD_BYTES, *pattern.arguments, self._mismatch_counter)
        self.cuda.launch_kernel(self._kernels[kernel], *map(c_uint64, arguments))


def round_down_to_power_of_two(limit: float) -> int:
    return 1 << int(limit).bit_length() - 1


@lru_cache(maxsize=None)
def _create_context(library_paths: Sequence[str]) -> GpuBenchmarkContext:
    return GpuBenchmarkContext(CudaDriver(library_paths))


def get_process_context(spec: Message) -> GpuBenchmarkContext:
    """Return the context of the only device visible to this process. All steps share it."""
    return _create_context(tuple(spec["libraries"]))


def initialize(result: Message, spec: Message) -> None:
    """Store the bytes that the steps may allocate. MIG compute instances share their memory."""
    result["room"] = int(get_process_context(spec).cuda.get_free_bytes() * spec["memory_share"])
