"""The built-in engine is evaluated on its stored numbers, which agree with its printed table."""

import json
from dataclasses import replace
from typing import get_args

import pytest

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import Collective, SizeSweep
from pytest_fabric.workloads.collectives.builtin_response import BuiltinRunRecord
from pytest_fabric.workloads.collectives.parse.reader import parse_log
from tests.workloads.collectives.builtin_engine.harness import PAIR, build_request, parse_run_log


def build_run(collective="all_reduce", mismatch_count=0, error=None):
    """Return the stored response of two ranks, of which the second takes twice as long."""
    request = build_request(collective=collective, sizes=SizeSweep(1 << 10, 1 << 30, 1 << 10))
    in_place_count = None if collective in ("alltoall", "sendrecv") else 0
    ready, measured = [], []
    for rank, node in enumerate(PAIR):
        description = {"pid": 100 + rank, "host": f"{node}.example", "bus": "0000:1B:00.0"}
        description |= {"name": "H100", "nccl": 22803, "library": "libnccl.so.2"}
        ready.append({"ranks": [{"found": description}]})
        rows = [
            [seconds * (rank + 1), mismatch_count * rank, seconds * (rank + 1.1), in_place_count]
            for seconds in (21.137e-6, 77.731e-6, 7.77713e-3)
        ]
        response = {"found": {"rows": rows}}
        if error and rank:
            response = {"found": {"rows": rows[:1]}, "error": error}
        debug_line = f"{node}:{100 + rank}:1 [0] NCCL INFO Using network IB\n"
        measured.append({"ranks": [response], "stderr": debug_line})
    record = BuiltinRunRecord(request, PAIR, 60, ready, measured)
    return json.loads(json.dumps(record.build_response()))


@pytest.mark.parametrize("collective", get_args(Collective))
def test_stored_numbers_equal_the_printed_table(collective):
    run = build_run(collective)
    stored, printed = parse_run_log(run), parse_log(run["log"].splitlines())
    assert stored.valid
    assert stored.runs == (replace(printed.runs[0], out_of_bounds=None),)
    assert stored.processes == printed.processes


def test_time_is_the_mean_over_the_ranks():
    row = parse_run_log(build_run()).runs[0].rows[-1]
    assert (row.bytes, row.time_us_in_place, row.busbw) == (1 << 30, 12443.41, 92.04)


def test_table_in_the_log_is_not_read():
    run = build_run()
    lines = [line for line in run["log"].splitlines() if " float " not in line]
    assert parse_run_log({**run, "log": "\n".join(lines)}) == parse_run_log(run)


def test_run_of_a_previous_release_is_read_from_its_log():
    run = build_run()
    log = parse_run_log({"status": 0, "log": run["log"].rpartition("# End")[0]})
    assert log.valid
    assert log.runs[0].rows == parse_run_log(run).runs[0].rows


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"mismatch_count": 1}, "wrong_values"),
        ({"error": "ncclAllReduce: unhandled system error"}, "crash"),
        ({"mismatch_count": 1, "error": "ncclAllReduce: unhandled system error"}, "wrong_values"),
    ],
)
def test_failed_run_has_the_same_reason_as_its_log(fault, reason):
    run = build_run(**fault)
    assert parse_run_log(run).runs[0].reason == reason
    assert parse_log(run["log"].splitlines()).runs[0].reason == reason


def test_missing_row_of_one_rank_invalidates_the_run():
    run = build_run()
    run["result"]["ranks"][1]["rows"].pop()
    assert parse_run_log(run).runs[0].reason == "truncated"


@pytest.mark.parametrize(
    "row", [[0.0, 0, 1.0, 0], [-1.0, 0, 1.0, 0], [1.0, None, 1.0, 0], [1.0, 0, 1.0, None], [1.0, 0]]
)
def test_invalid_row_is_unknown(row):
    run = build_run()
    run["result"]["ranks"][1]["rows"][0] = row
    with pytest.raises(Unknown):
        parse_run_log(run)


def test_truncated_debug_output_is_unknown():
    run = build_run()
    with pytest.raises(Unknown, match="truncated"):
        parse_run_log({**run, "log": run["log"].rpartition("gpu02:")[0]})
