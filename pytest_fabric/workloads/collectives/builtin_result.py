"""Parses the numbers that the built-in engine stores under "result" in the response of a run.

    collective          the name of the collective
    sizes               the requested message sizes in bytes
    reduced_max_bytes   the size limit if GPU memory shortened the sweep, else null
    failure             the first failure of a rank, else null
    ranks               rank, host, pid, device, bus, gpu and rows of each initialized rank

A rank has one row for each size that it completed: the time in microseconds and the mismatch count
out of place, then both in place. The last is null for a collective with no in-place validation.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from pytest_fabric.agent.collectives import CHECKED_IN_PLACE, compute_shape
from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.raw_data import RawData
from pytest_fabric.core.requests import Response
from pytest_fabric.workloads.collectives.builtin_response import (
    LOG_END,
    aggregate_rows,
    compute_bus_factor,
    is_valid_row,
)
from pytest_fabric.workloads.collectives.parse.model import NcclLog, NcclRun, RankDevice, SizeResult
from pytest_fabric.workloads.collectives.parse.processes import ProcessParser
from pytest_fabric.workloads.collectives.parse.reader import parse_log


def parse_run_response(response: Response, log_lines: Iterable[str]) -> NcclLog:
    """Parse one run of either engine; raise Unknown if its stored numbers are invalid.

    If `response` has a "result", only NCCL's debug messages are read from `log_lines`. Otherwise
    it is from nccl-tests or from an earlier release, and the table in the log is parsed too.
    """
    if "result" not in response:
        return parse_log(log_lines)
    run = _parse_result(RawData(response).get_section("result"))
    processes, line = ProcessParser(), ""
    for device in run.devices:
        processes.register_process(device.host, device.pid)
    for line in log_lines:
        processes.parse_line(line)
    if line.rstrip() != LOG_END:
        raise Unknown("the log with NCCL's debug output is truncated")
    return NcclLog((run,), processes.build())


def _parse_result(result: RawData) -> NcclRun:
    collective, sizes = result.get_text("collective"), result.get_list("sizes", int)
    ranks = [RawData(rank) for rank in result.get_list("ranks", dict)]
    devices = tuple(map(_parse_device, ranks))
    tables = [_parse_rows(rank, collective, len(sizes)) for rank in ranks]
    rows, average_busbw = _summarize_sizes(collective, sizes, tables)
    has_all_ranks = [device.rank for device in devices] == list(range(len(devices)))
    run = NcclRun(
        collective=collective,
        ranks=len(devices) if devices and has_all_ranks else None,
        devices=devices,
        rows=rows,
        average_busbw=average_busbw,
        reduced_max_bytes=(
            None if _is_null(result, "reduced_max_bytes") else result.get("reduced_max_bytes", int)
        ),
    )
    if run.wrong:
        problem = f"Data validation found mismatched values ({run.wrong})."
        return replace(run, reason="wrong_values", problem=problem)
    if not _is_null(result, "failure"):
        return replace(run, reason="crash", problem=f"The run failed: {result.get_text('failure')}")
    if not run.rows or len(run.rows) < len(sizes):
        problem = f"The ranks completed {len(run.rows)} of {len(sizes)} message sizes."
        return replace(run, reason="truncated", problem=problem)
    return run


def _is_null(data: RawData, key: str) -> bool:
    return key in data.raw and data.raw[key] is None


def _parse_device(rank: RawData) -> RankDevice:
    return RankDevice(
        rank=rank.get("rank", int),
        host=rank.get_text("host"),
        pid=rank.get("pid", int),
        device=rank.get("device", int),
        bus=rank.get_text("bus"),
        gpu=rank.get_text("gpu"),
    )


def _parse_rows(rank: RawData, collective: str, size_count: int) -> list[list[Any]]:
    rows = rank.get_list("rows", list)
    if len(rows) > size_count or not all(map(is_valid_row, rows)):
        raise rank.make_invalid_error("rows")
    if collective in CHECKED_IN_PLACE and any(None in row for row in rows):
        raise Unknown(f"a rank stored no in-place mismatch count for {collective}")
    return rows


def _summarize_sizes(
    collective: str, sizes: Sequence[int], tables: Sequence[Sequence[Sequence[Any]]]
) -> tuple[tuple[SizeResult, ...], float | None]:
    """Return the result of each size and the average busbw, rounded as nccl-tests prints them."""
    results, busbw_values = [], []
    for requested_size, placements in zip(sizes, aggregate_rows(tables), strict=False):
        _, size = compute_shape(collective, requested_size, len(tables))
        factor = compute_bus_factor(collective, len(tables))
        busbw, busbw_in_place = (placement.compute_algbw(size) * factor for placement in placements)
        busbw_values += [busbw, busbw_in_place]
        results.append(
            SizeResult(
                bytes=size,
                time_us=round(placements[0].time_us, 2),
                time_us_in_place=round(placements[1].time_us, 2),
                busbw=_round_bandwidth(busbw),
                busbw_in_place=_round_bandwidth(busbw_in_place),
                wrong=sum(placement.mismatch_count or 0 for placement in placements),
            )
        )
    return tuple(results), float(f"{fmean(busbw_values):g}") if results else None


def _round_bandwidth(bandwidth: float) -> float:
    """Round to two decimals, or below 1 GB/s to three digits, so that the result is not zero."""
    return float(f"{bandwidth:.3g}") if bandwidth < 1 else round(bandwidth, 2)
