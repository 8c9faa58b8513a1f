"""Builds the MPIJob for one job, and parses its launcher's log."""

import math
import re
from shlex import join

from pytest_fabric.backends.jobs import (
    JobSpec,
)
from pytest_fabric.backends.kubernetes import manifests, scripts
from pytest_fabric.backends.kubernetes.manifests import Manifest
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.kubernetes.scripts import RUNTIME_DIRECTORY
from pytest_fabric.backends.mpi import mpirun
from pytest_fabric.config.group import Group
from pytest_fabric.core.requests import Response

ROLE_LABEL = "pytest-fabric/role"
GRACE_SECONDS = 120  # For DNS to resolve the workers, and for mpirun to exit.
_KEY_DIRECTORY = "/root/.ssh"  # The MPI Operator mounts each job's generated key here.
_BEGIN, _WORKER, _END = (f"pytest-fabric: {marker}" for marker in ("log", "worker", "status"))
_TIMEOUT_STATUSES = (124, 137)


def should_use_mpi_job(job: JobSpec, group: Group) -> bool:
    """Return whether to use an MPIJob. Single-node and single-rail jobs use the probe pods."""
    if job.shares_gpus:  # An MPIJob would delete the pods that run the stress load.
        return False
    gpus = group.expect.gpus
    uses_all_gpus = gpus is not None and job.ranks_per_node == gpus.count
    return (
        get_kubernetes_config(group).launcher == "mpijob" and uses_all_gpus and len(job.nodes) > 1
    )


def _render_worker_script(group: Group) -> str:
    sshd = scripts.render_sshd_command(
        group, f"{_KEY_DIRECTORY}/id_rsa", f"{_KEY_DIRECTORY}/authorized_keys"
    )
    return f"""\
{scripts.render_rank_setup(group)}echo "$NODE" >{RUNTIME_DIRECTORY}/node
mkdir -p /run/sshd
exec {sshd} -D
"""


def _render_launcher_script(job: JobSpec, group: Group) -> str:
    """Render the launcher's script, which queries each worker for its assigned node."""
    group = scripts.configure_mpirun_for_pods(group, f"{_KEY_DIRECTORY}/id_rsa")
    settings = group.nccl.mpirun
    names = [f"fabric-worker-{number + 1}" for number in range(len(job.nodes))]
    peers = [mpirun.MpiPeer(name, settings.ssh_port) for name in names]
    options = {**settings.ssh_options, "BatchMode": "yes", "ConnectTimeout": "10"}
    ssh = ["ssh", "-n", "-p", str(settings.ssh_port), *(f"-o{k}={v}" for k, v in options.items())]
    return f"""\
exec 2>&1
cd {RUNTIME_DIRECTORY}
echo "* $(cat {_KEY_DIRECTORY}/id_rsa.pub)" >known_hosts
printf '%s\\n' {join(job.nodes)} >nodes-by-rack
for worker in $(cut -d' ' -f1 /etc/mpi/hostfile); do
  until identity=$({join(ssh)} "$worker" 'cat {RUNTIME_DIRECTORY}/node; uname -n'); do sleep 1; done
  set -- $identity
  echo "{_WORKER} $1 $2" >>out
  echo "Host fabric-worker-$(grep -nxF "$1" nodes-by-rack | cut -d: -f1)" >>ssh_config
  echo "HostName $worker" >>ssh_config
done
unset OMPI_MCA_orte_default_hostfile
export {{OMPI_MCA_plm_rsh,PRTE_MCA_plm_ssh}}_agent="ssh -F $PWD/ssh_config"
cat >launch <<'END OF LAUNCH'
{mpirun.render_job_script(job, group, peers)}END OF LAUNCH
# Printed at the end, when the kubelet is least likely to rotate it.
timeout -k 10 {math.ceil(job.timeout_seconds)} bash launch >>out 2>errors
status=$?
echo "{_BEGIN}"; cat out; echo; cat errors; echo; echo "{_END} $status"
exit $status
"""


def _compute_deadline_seconds(job: JobSpec, group: Group) -> float:
    return get_kubernetes_config(group).start_timeout + job.timeout_seconds + GRACE_SECONDS


def build_mpi_job(job: JobSpec, group: Group, run_id: str, name: str) -> Manifest:
    """Build the MPIJob manifest. Ranks are assigned in the order of `job.nodes`."""
    root_variables = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")
    launcher = _build_replica(
        manifests.build_base_pod(
            group, run_id, name, job.nodes, _render_launcher_script(job, group)
        ),
        "launcher",
        [{"name": variable, "value": "1"} for variable in root_variables],
    )
    worker = _build_replica(
        manifests.build_gpu_pod(group, run_id, name, job.nodes, _render_worker_script(group)),
        "worker",
        [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    )
    anti_affinity_term = {
        "labelSelector": {"matchLabels": {manifests.JOB_LABEL: name, ROLE_LABEL: "worker"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [anti_affinity_term]}
    worker["template"]["spec"]["affinity"]["podAntiAffinity"] = required
    policy = {
        "cleanPodPolicy": "Running",
        "backoffLimit": 0,  # A retry could mask a failure.
        "activeDeadlineSeconds": math.ceil(_compute_deadline_seconds(job, group)),
        "ttlSecondsAfterFinished": 600,
    }
    replicas = {
        "Launcher": {"replicas": 1, **launcher},
        "Worker": {"replicas": len(job.nodes), **worker},
    }
    return {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": manifests.build_metadata(group, run_id, name),
        "spec": {
            "slotsPerWorker": job.ranks_per_node,
            "runPolicy": policy,
            "mpiReplicaSpecs": replicas,
        },
    }


def _build_replica(template: Manifest, role: str, env: list[Manifest]) -> Manifest:
    overlay = {
        "metadata": {"labels": {ROLE_LABEL: role}},
        "spec": {"containers": [{"name": manifests.CONTAINER_NAME, "env": env}]},
    }
    return {"restartPolicy": "Never", "template": manifests.merge_manifests(template, overlay)}


def build_owner_job(job: JobSpec, group: Group, run_id: str, name: str) -> Manifest:
    """Build a Job without pods that owns the MPIJob, so that its deadline deletes both."""
    template = {
        "spec": {"containers": [{"name": "none", "image": get_kubernetes_config(group).image}]}
    }
    owner = manifests.build_job(
        group, run_id, name, template, _compute_deadline_seconds(job, group) + GRACE_SECONDS
    )
    owner["spec"] |= {"parallelism": 0, "completions": 1}
    return owner


def add_owner_reference(manifest: Manifest, owner: Manifest) -> Manifest:
    """Return `manifest` with an owner reference to `owner`, a Job from the API server."""
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    references = [{"apiVersion": "batch/v1", "kind": "Job", **identity}]
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": references}}


def parse_launcher_log(text: str) -> Response:
    """Convert a launcher's log to a run result, or to an error if it is truncated or rotated."""
    _, begin_marker, log = f"\n{text}".partition(f"\n{_BEGIN}\n")
    status_match = re.search(rf"\n{_END} (\d{{1,3}})\n?\Z", text)
    if status_match is None:
        tail = " ".join(text[-2000:].split())[-200:] or "nothing"
        return {"error": f"the launcher's log is truncated; it ends with: {tail}", "log": text}
    if not begin_marker:
        next_step = "Raise the kubelet's containerLogMaxSize, or set kubernetes.launcher: pods."
        return {
            "error": "the launcher's log was rotated, and its start is lost",
            "next": next_step,
            "log": text,
        }
    status = int(status_match[1])
    return {
        "status": status,
        "stopped": "timeout" if status in _TIMEOUT_STATUSES else None,
        "hostnames": dict(re.findall(rf"^{_WORKER} (\S+) (\S+)$", log, re.M)),
        "log": log,
    }
