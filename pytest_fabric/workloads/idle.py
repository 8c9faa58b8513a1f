"""Decides from a snapshot whether another process is using a node's GPUs."""

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.hostlist import fold
from pytest_fabric.core.units import format_approximate_size
from pytest_fabric.hardware.nvidia.page_cache import IN_USE_BYTES, get_job_bytes
from pytest_fabric.hardware.nvidia.parse import Gpu
from pytest_fabric.hardware.snapshot import NodeSnapshot


def describe_gpu_usage(gpu: Gpu) -> str | None:
    """Return what is using `gpu`, or None if it is idle.

    Inside a container, NVML lists no outside process but still shows the allocated memory.
    """
    if gpu.processes:
        return f"process {', '.join(map(str, gpu.processes))} is on it"
    if (job_bytes := get_job_bytes(gpu)) > IN_USE_BYTES:
        return f"{format_approximate_size(job_bytes)} of its memory is in use"
    return None


def check_gpus_idle(node: str, snapshot: NodeSnapshot) -> Unknown | None:
    """Return the error that prevents load on `node`, or None if all its GPUs are idle."""
    try:
        usage_by_gpu = {
            gpu.name: usage for gpu in snapshot.gpus if (usage := describe_gpu_usage(gpu))
        }
    except Unknown as error:
        return Unknown(f"on {node}: {error.reason}", error.next_step)
    if not usage_by_gpu:
        return None
    reason = f"{fold(usage_by_gpu)} of {node} is busy: {next(iter(usage_by_gpu.values()))}"
    return Unknown(reason, "Keep other jobs off the nodes, and run again.")
