"""Declares the keys of `inspect --json`, so that renaming a parser's field cannot change them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_fabric.hardware.host.parse_kernel_log import KernelLog
    from pytest_fabric.hardware.nvidia.parse_dcgm import DcgmDiagnosis
    from pytest_fabric.workloads.collectives.diagnosis import FailureCause
    from pytest_fabric.workloads.collectives.parse.model import NcclRun
    from pytest_fabric.workloads.perftest.parse import BandwidthRow, LatencyRow, PerftestTable


def serialize_failure_cause(cause: FailureCause) -> dict[str, Any]:
    return {
        "name": cause.name,
        "layer": cause.layer,
        "fatal": cause.fatal,
        "launch": cause.launch,
        "summary": cause.summary,
        "hosts": cause.hosts,
        "line": cause.line,
        "next": cause.next,
        "secondary": cause.secondary,
        "defect": cause.defect,
    }


def serialize_nccl_run(run: NcclRun, thresholds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    devices = [
        {
            "rank": device.rank,
            "host": device.host,
            "pid": device.pid,
            "device": device.device,
            "bus": device.bus,
            "gpu": device.gpu,
            "group": device.group,
        }
        for device in run.devices
    ]
    rows = [
        {
            "bytes": row.bytes,
            "time_us": row.time_us,
            "time_us_in_place": row.time_us_in_place,
            "busbw": row.busbw,
            "busbw_in_place": row.busbw_in_place,
            "wrong": row.wrong,
        }
        for row in run.rows
    ]
    return {
        "collective": run.collective,
        "ranks": run.ranks,
        "devices": devices,
        "rows": rows,
        "average_busbw": run.average_busbw,
        "out_of_bounds": run.out_of_bounds,
        "problem": run.problem,
        "reason": run.reason,
        "groups": run.groups,
        "reduced_max_bytes": run.reduced_max_bytes,
        "cpu_time": run.cpu_time,
        "valid": run.valid,
        "hosts": run.hosts,
        "wrong": run.wrong,
        "floors": thresholds,
    }


def serialize_kernel_log(log: KernelLog) -> dict[str, Any]:
    events = [
        {
            "kind": event.kind,
            "address": event.address,
            "code": event.code,
            "line": event.line,
            "uptime": event.uptime,
            "number": event.number,
            "fatal": event.fatal,
            "detail": event.detail,
        }
        for event in log.events
    ]
    return {
        "events": events,
        "driver": log.driver,
        "module": log.module,
        "lines": log.lines,
        "looks_like_kernel_log": log.looks_like_kernel_log,
    }


def serialize_dcgm_diagnosis(diagnosis: DcgmDiagnosis) -> dict[str, Any]:
    results = [
        {
            "test": result.test,
            "gpu": result.gpu,
            "status": result.status,
            "warnings": result.warnings,
        }
        for result in diagnosis.results
    ]
    return {
        "results": results,
        "error": diagnosis.error,
        "version": diagnosis.version,
        "driver": diagnosis.driver,
        "detected_gpus": diagnosis.detected_gpus,
        "serials": diagnosis.serials,
    }


def serialize_perftest_table(table: PerftestTable) -> dict[str, Any]:
    return {
        "tool": table.tool,
        "bidirectional": table.bidirectional,
        "use_cuda": table.use_cuda,
        "loopback": table.loopback,
        "unit": table.unit,
        "settings": table.settings,
        "rows": list(map(_serialize_perftest_row, table.rows)),
        "device": table.device,
        "last": _serialize_perftest_row(table.largest_size_rows[-1]),
    }


def _serialize_perftest_row(row: BandwidthRow | LatencyRow) -> dict[str, Any]:
    from pytest_fabric.workloads.perftest.parse import BandwidthRow

    if isinstance(row, BandwidthRow):
        return {
            "bytes": row.bytes,
            "peak": row.peak,
            "average": row.average,
            "mpps": row.mpps,
            "gbps": row.gbps,
        }
    return {
        "bytes": row.bytes,
        "t_min": row.t_min,
        "t_max": row.t_max,
        "t_typical": row.t_typical,
        "t_avg": row.t_avg,
    }
