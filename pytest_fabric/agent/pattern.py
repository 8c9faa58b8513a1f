"""Fills GPU memory with a pattern, and counts mismatches against it, on the GPU.

Element i is `copies * A + weight * B`, where A and B are bits of a hash of `start + i`. A block at
the wrong offset therefore differs, and so does a sum that omits or repeats a rank. All values
and sums are integers below 2**24, which float32 adds exactly in any order.
"""

import struct
from ctypes import c_uint32, c_uint64
from typing import NamedTuple

from pytest_fabric.agent.cuda import CudaDriver

_PTX = """
.version 6.0
.target sm_60
.address_size 64
.visible .entry pattern(.param .u64 p_data, .param .u64 p_count, .param .u64 p_wrong,
    .param .u64 p_start, .param .u32 p_mask, .param .u32 p_copies, .param .u32 p_weight)
{
    .reg .pred done, filling, differs;
    .reg .b32 mask, copies, weight, block, width, thread, blocks, a, b, seen;
    .reg .f32 real;
    .reg .b64 data, count, wrong, start, i, stride, hash, high, at, misses;
    ld.param.u64 data, [p_data];
    ld.param.u64 count, [p_count];
    ld.param.u64 wrong, [p_wrong];
    ld.param.u64 start, [p_start];
    ld.param.u32 mask, [p_mask];
    ld.param.u32 copies, [p_copies];
    ld.param.u32 weight, [p_weight];
    mov.u32 block, %ctaid.x;
    mov.u32 width, %ntid.x;
    mov.u32 thread, %tid.x;
    mov.u32 blocks, %nctaid.x;
    cvt.u64.u32 i, thread;
    mad.wide.u32 i, block, width, i;
    mul.wide.u32 stride, blocks, width;
    mov.u64 misses, 0;
    setp.eq.u64 filling, wrong, 0;
NEXT:
    setp.ge.u64 done, i, count;
    @done bra END;
    add.u64 hash, start, i;
    mul.lo.u64 hash, hash, 0x9E3779B97F4A7C15;
    shr.u64 high, hash, 32;
    xor.b64 hash, hash, high;
    mul.lo.u64 hash, hash, 0xD6E8FEB86659FD93;
    shr.u64 high, hash, 32;
    cvt.u32.u64 a, high;
    shr.u32 b, a, 29;
    add.u32 b, b, 1;
    and.b32 a, a, mask;
    mul.lo.u32 a, a, copies;
    mad.lo.u32 a, b, weight, a;
    cvt.rn.f32.u32 real, a;
    mov.b32 a, real;
    mad.lo.u64 at, i, 4, data;
    add.u64 i, i, stride;
    @filling st.global.b32 [at], a;
    @filling bra NEXT;
    ld.global.b32 seen, [at];
    setp.ne.u32 differs, seen, a;
    @differs add.u64 misses, misses, 1;
    bra NEXT;
END:
    setp.ne.u64 differs, misses, 0;
    @differs red.global.add.u64 [wrong], misses;
    ret;
}
"""
_WEIGHT_COUNT = 16  # With B at most 8, this leaves sums exact up to 65,536 ranks.
_STREAM_BITS = 40


class PatternValues(NamedTuple):
    start: int
    mask: int
    copies: int
    weight: int

    def advance(self, element_count: int) -> "PatternValues":
        return self._replace(start=self.start + element_count)


def make_stream_values(seed: int) -> PatternValues:
    """Return the pattern for a collective that performs no reduction."""
    return make_term_values(seed, 0, 1)


def make_term_values(seed: int, rank: int, rank_count: int) -> PatternValues:
    """Return the pattern that `rank` contributes to a sum."""
    mask = (1 << (23 - (rank_count - 1).bit_length())) - 1
    return PatternValues((seed << _STREAM_BITS) % (1 << 64), mask, 1, 1 + rank % _WEIGHT_COUNT)


def make_sum_values(seed: int, rank_count: int) -> PatternValues:
    weight = sum(1 + rank % _WEIGHT_COUNT for rank in range(rank_count))
    return make_term_values(seed, 0, rank_count)._replace(copies=rank_count, weight=weight)


class PatternKernel:
    def __init__(self, cuda: CudaDriver) -> None:
        self._cuda = cuda
        self._kernel = cuda.load_kernels(_PTX, "pattern")["pattern"]
        self._counter = cuda.allocate(8)
        self._cuda.write(self._counter, bytes(8))

    def fill(self, address: int, count: int, values: PatternValues) -> None:
        self._launch(address, count, 0, values)

    def compare(self, address: int, count: int, values: PatternValues) -> None:
        self._launch(address, count, self._counter, values)

    def pop_mismatch_count(self) -> int:
        """Return the number of mismatched elements since the last call."""
        (count,) = struct.unpack("Q", self._cuda.read(self._counter, 8))
        self._cuda.write(self._counter, bytes(8))
        return int(count)

    def _launch(self, address: int, count: int, counter: int, values: PatternValues) -> None:
        wide_arguments = map(c_uint64, (address, count, counter, values.start))
        self._cuda.launch_kernel(self._kernel, *wide_arguments, *map(c_uint32, values[1:]))
