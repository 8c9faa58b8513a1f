"""Simulated faults in Slurm's configuration and node states."""

import re

from pytest_fabric.backends.slurm.rules import STATE_CHECK
from pytest_fabric.config.mig import MigLayout
from pytest_fabric.hardware.nvidia.simulate import set_mig
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import SimulatedMachine, make_command_result

MIG_TARGET, WHOLE_GPU_TARGET = "deepops-mig", "deepops-slurm"


def set_unavailable(machine: SimulatedMachine, state: str, reason: str) -> None:
    machine.scheduler.update(State=state, Reason=reason)
    if machine.group.settings.access.via == "slurm":
        machine.probe_error = {
            "error": f"{state}: {reason}",
            "unreachable": False,
            "cause": STATE_CHECK,
        }


@register_fault("slurm-drained", STATE_CHECK, target=WHOLE_GPU_TARGET, required_keys="slurm")
def inject_slurm_drained(machine: SimulatedMachine) -> None:
    """An admin has drained the node."""
    set_unavailable(machine, "IDLE+DRAIN", "GPU 3 runs hot")


@register_fault("slurm-down", STATE_CHECK, target=WHOLE_GPU_TARGET, required_keys="slurm")
def inject_slurm_down(machine: SimulatedMachine) -> None:
    """The node's slurmd does not respond."""
    set_unavailable(machine, "DOWN+NOT_RESPONDING", "Not responding")


@register_fault("slurm-gres-wrong", "slurm.gres", target=MIG_TARGET, required_keys="slurm gpus")
def inject_slurm_gres_wrong(machine: SimulatedMachine) -> None:
    """slurm.conf has Gres=gpu:8 although MIG is enabled; without MIG, it lists one GPU too few."""
    machine.scheduler["Gres"] = f"gpu:{len(machine.gpus) - (not machine.group.uses_mig)}"


@register_fault("slurm-gres-stale", "slurm.devices", target="slurm", required_keys="slurm")
def inject_slurm_gres_stale(machine: SimulatedMachine) -> None:
    """A GPU was partitioned into MIG instances, and its Gres was not updated."""
    set_mig(machine.gpus[-1], MigLayout(True, {"3g.40gb": 2}))


@register_fault("slurm-cpus-wrong", "slurm.cpus", target=WHOLE_GPU_TARGET, required_keys="slurm")
def inject_slurm_cpus_wrong(machine: SimulatedMachine) -> None:
    """slurm.conf has the CPUs of a larger machine."""
    machine.scheduler["CPUTot"] += 32


@register_fault(
    "slurm-memory-unset", "slurm.memory", target=WHOLE_GPU_TARGET, required_keys="slurm"
)
def inject_slurm_memory_unset(machine: SimulatedMachine) -> None:
    """slurm.conf leaves RealMemory at its default of 1 MB."""
    machine.scheduler["RealMemory"] = 1


@register_fault("slurm-wrong-socket", "slurm.affinity", target=MIG_TARGET, required_keys="slurm")
def inject_slurm_wrong_socket(machine: SimulatedMachine) -> None:
    """gres.conf binds every GPU to socket 0."""
    machine.scheduler["Gres"] = re.sub(r"\(S:.*?\)", "(S:0)", machine.scheduler["Gres"])


@register_fault(
    "slurm-static-gres", "slurm.autodetect", target=MIG_TARGET, required_keys="slurm.autodetect"
)
def inject_slurm_static_gres(machine: SimulatedMachine) -> None:
    """gres.conf sets AutoDetect=off for this node."""
    machine.command_results["gres.conf"] = make_command_result(
        f"AutoDetect=nvml\nNodeName={machine.name} AutoDetect=off Name=gpu File=/dev/nvidia[0-7]\n"
    )


@register_fault("slurm-jobs-unconfined", "slurm.job_gpus", target=MIG_TARGET, required_keys="slurm")
def inject_slurm_jobs_unconfined(machine: SimulatedMachine) -> None:
    """A job that requests one GPU can access all GPUs."""
    machine.latent_faults["unconfined jobs"] = True
