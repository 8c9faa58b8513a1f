"""Runs the GPU stress steps on a node, with one process for each GPU or MIG instance."""

import threading
from typing import Callable, Dict, Iterable

from pytest_fabric.agent import subprocess_worker
from pytest_fabric.agent.protocol import Message

START = "start"
STEPS = {
    START: "gpu_benchmark.initialize",
    "patterns": "copies.verify_memory_patterns",
    "memory": "copies.measure_hbm_bandwidth",
    "host": "copies.measure_host_bandwidth",
    "matrix": "gemm.measure_throughput",
}
_SEQUENTIAL_STEPS = ("host",)  # GPUs share their PCIe uplinks.


def run(result: Message, spec: Message) -> None:
    with open("/proc/sys/kernel/random/boot_id") as file:
        result["boot"] = file.read().strip()
    devices = spec["devices"]
    result.update(devices={name: {} for name in devices}, peers=None)
    processes = {
        name: subprocess_worker.SubprocessWorker(_build_environment([device["uuid"]]))
        for name, device in devices.items()
    }
    try:
        for step in (START, *spec["steps"]):
            _run_step(step, processes, result["devices"], spec)
    finally:
        _run_concurrently(lambda name: processes[name].terminate(), processes)
    if spec["peers"] and not any(map(_has_failed, result["devices"].values())):
        result["peers"] = subprocess_worker.call_in_subprocess(
            "copies.measure_p2p_bandwidth",
            {"libraries": spec["libraries"], "names": spec["peers"]},
            _build_environment(devices[name]["uuid"] for name in spec["peers"]),
            spec["patience"],
        )


def _build_environment(uuids: Iterable[str]) -> Dict[str, str]:
    """Select the devices, and disable the JIT cache, which writes to the home directory."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "CUDA_CACHE_DISABLE": "1"}


def _has_failed(steps: Message) -> bool:
    return any("error" in section for section in steps.values())


def _run_step(
    step: str,
    processes: Dict[str, subprocess_worker.SubprocessWorker],
    results: Message,
    spec: Message,
) -> None:
    def run_on_device(name: str) -> None:
        start_result = results[name].get(START, {}).get("found", {})
        step_spec = {**spec["devices"][name], **spec["matrix"], **start_result}
        seconds = spec["patience"] + (step_spec["seconds"] if step == "matrix" else 0)
        step_spec["libraries"] = spec["libraries"]
        results[name][step] = processes[name].call(STEPS[step], step_spec, seconds)
        if _has_failed(results[name]):
            processes[name].terminate()

    healthy = [name for name in processes if not _has_failed(results[name])]
    for batch in ([name] for name in healthy) if step in _SEQUENTIAL_STEPS else [healthy]:
        _run_concurrently(run_on_device, batch)


def _run_concurrently(job: Callable[[str], None], names: Iterable[str]) -> None:
    threads = [threading.Thread(target=job, args=(name,), daemon=True) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
