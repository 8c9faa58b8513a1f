"""Tests the pattern kernel and a rank's NCCL calls, which need a real GPU."""

import struct

import pytest

from pytest_fabric.agent import pattern, rank
from pytest_fabric.agent.cuda import CudaDriver
from pytest_fabric.agent.protocol import NodeOperationError


@pytest.fixture(scope="module")
def cuda():
    try:
        cuda = CudaDriver()
        cuda.set_device(0)
    except NodeOperationError as error:
        pytest.skip(f"needs a GPU: {error}")
    return cuda


def test_one_flipped_bit_and_a_misplaced_block_are_counted(cuda):
    count = min(cuda.get_free_bytes() // 8, 5 << 30)  # Over 2**32 elements, if they fit.
    data, kernel, values = (
        cuda.allocate(4 * count),
        pattern.PatternKernel(cuda),
        pattern.make_stream_values(7),
    )

    def count_mismatches(expected):
        kernel.compare(data, count, expected)
        return kernel.pop_mismatch_count()

    kernel.fill(data, count, values)
    assert count_mismatches(values) == 0
    last = data + 4 * (count - 1)
    cuda.write(last, struct.pack("I", struct.unpack("I", cuda.read(last, 4))[0] ^ 1))
    assert count_mismatches(values) == 1
    assert count_mismatches(values.advance(1 << 32)) > 0.99 * count
    assert count_mismatches(pattern.make_stream_values(8)) > 0.99 * count
    cuda.free(data)


def test_the_terms_of_all_ranks_add_up_to_the_total(cuda):
    count, ranks = 1000, 40
    data, kernel = cuda.allocate(4 * count), pattern.PatternKernel(cuda)

    def read(values):
        kernel.fill(data, count, values)
        return struct.unpack(f"{count}f", cuda.read(data, 4 * count))

    terms = [read(pattern.make_term_values(3, rank, ranks)) for rank in range(ranks)]
    assert tuple(map(sum, zip(*terms, strict=True))) == read(pattern.make_sum_values(3, ranks))
    assert len(set(terms[0])) > 0.9 * count
    cuda.free(data)


def test_rank_joins_successive_groups_beside_its_pinned_communicator(cuda):
    spec = {
        "index": 0,
        "libraries": [],
        "creates_unique_id": True,
        "first_rank": 0,
        "rank_count": 1,
    }
    spec |= {"collective": "all_reduce", "sizes": [1 << 20], "iterations": 2, "warmup": 1}
    try:
        rank.probe_libraries({}, spec)
    except NodeOperationError as error:
        pytest.skip(f"needs a GPU and libnccl: {error}")
    for _ in range(3):
        ready, measured = {}, {}
        rank.initialize(ready, spec)
        rank.measure(measured, {**spec, "unique_id": ready["unique_id"]})
        assert [row[1::2] for row in measured["rows"]] == [[0, 0]]
