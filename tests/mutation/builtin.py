"""Converts simulated nccl-tests logs to responses of the built-in engine."""

from pytest_fabric.core.requests import CollectiveRequest
from pytest_fabric.workloads.collectives.builtin_response import BuiltinRunRecord
from pytest_fabric.workloads.collectives.parse.reader import parse_log


def build_record(request, nodes, log):
    (run,) = parse_log(log.splitlines()).runs
    rows = [[r.time_us / 1e6, r.wrong, r.time_us_in_place / 1e6, r.wrong] for r in run.rows]
    ready, measured = [], []
    for node in nodes:
        ranks = [rank for rank in run.devices if rank.host == node]
        rank_infos = [
            {"pid": r.pid, "host": r.host, "bus": r.bus, "name": r.gpu}
            | {"nccl": 22703, "library": "libnccl.so.2"}
            for r in ranks
        ]
        debug = [line for line in log.splitlines(keepends=True) if line.startswith(f"{node}:")]
        ready.append({"ranks": [{"found": rank_info} for rank_info in rank_infos]})
        measured.append(
            {"ranks": [{"found": {"rows": rows}}] * len(ranks), "stderr": "".join(debug)}
        )
    return BuiltinRunRecord(request, nodes, 60, ready, measured)


def convert_to_builtin_response(request, response):
    if not isinstance(request, CollectiveRequest):
        return response
    runs = [
        build_record(request, nodes, run["log"]).build_response()
        if "Avg bus" in run["log"]
        else run
        for nodes, run in zip(request.groups, response["runs"], strict=True)
    ]
    return {"engine": "builtin", "runs": runs}
