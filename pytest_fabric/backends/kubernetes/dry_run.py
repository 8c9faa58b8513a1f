"""Renders the kubectl commands and manifests that `show` prints, as a shell script."""

from shlex import join, quote

from pytest_fabric.backends.jobs import JobSpec
from pytest_fabric.backends.kubernetes import manifests, mpijob, scripts
from pytest_fabric.backends.kubernetes.pod_config import get_kubernetes_config
from pytest_fabric.backends.mpi import mpirun
from pytest_fabric.backends.yaml_format import dump_yaml
from pytest_fabric.config.group import Group
from pytest_fabric.config.target import Target

MANUAL_RUN_ID = "by-hand"
_RUN_SELECTOR = f"-l {manifests.RUN_LABEL}={MANUAL_RUN_ID}"
_WAIT_OPTIONS = "--for=jsonpath={.status.ready}=1 --timeout=1h"


def _render_kubectl(group: Group) -> str:
    settings = get_kubernetes_config(group)
    options = {key: getattr(settings, key) for key in ("kubeconfig", "context", "namespace")}
    return join(["kubectl", *(f"--{key}={value}" for key, value in options.items() if value)])


def _render_create_command(group: Group, objects: list[manifests.Manifest]) -> str:
    text = dump_yaml(*objects)
    return f"{_render_kubectl(group)} create -f - <<'END OF MANIFEST'\n{text}END OF MANIFEST\n"


def _get_job_name(target: Target, node: str) -> str:
    return f"fabric-{MANUAL_RUN_ID}-{target.nodes.index(node) + 1}"


def render_dry_run_setup(target: Target) -> str:
    group = target.get_group(target.nodes[0])
    names = {node: _get_job_name(target, node) for node in target.nodes}
    jobs = [
        manifests.build_node_job(target.get_group(node), MANUAL_RUN_ID, name, node, name)
        for node, name in names.items()
    ]
    kubectl = _render_kubectl(group)
    job_loop = f"for job in {join(f'job/{name}' for name in names.values())}"
    return f"""\
# One pod per node, for the probe and mpirun. Each generates an SSH key and trusts the others.
{_render_create_command(group, jobs)}{kubectl} wait {_WAIT_OPTIONS} job {_RUN_SELECTOR}
keys=$({job_loop}; do {kubectl} exec $job -- bash -c {quote(scripts.PRINT_PUBLIC_KEY)}; done)
{job_loop}; do {kubectl} exec -i $job -- bash -c {quote(scripts.TRUST_STDIN_KEYS)} <<<"$keys"; done
# To delete them: {kubectl} delete job {_RUN_SELECTOR}
"""


def render_dry_run(target: Target, job: JobSpec) -> str:
    group = target.get_group(job.nodes[0])
    if mpijob.should_use_mpi_job(job, group):
        return _render_mpi_job(group, job)
    return _render_mpirun_in_pods(target, scripts.configure_mpirun_for_pods(group), job)


def _render_mpi_job(group: Group, job: JobSpec) -> str:
    kubectl, name = _render_kubectl(group), f"fabric-{MANUAL_RUN_ID}"
    manifest = mpijob.build_mpi_job(job, group, MANUAL_RUN_ID, name)
    launcher = f"job/{name}-launcher"
    return (
        f"{kubectl} delete job {_RUN_SELECTOR} --cascade=foreground  # Release the GPUs.\n"
        f"{_render_create_command(group, [manifest])}"
        f"{kubectl} wait --for=create {launcher}\n"
        f"{kubectl} wait {_WAIT_OPTIONS} {launcher}\n"
        f"{kubectl} logs --follow {launcher}\n"
        f"{kubectl} delete mpijob {name} --cascade=foreground\n"
    )


def _render_mpirun_in_pods(target: Target, group: Group, job: JobSpec) -> str:
    kubectl = _render_kubectl(group)
    first_name, *other_names = (_get_job_name(target, node) for node in job.nodes)
    placeholders = {f"POD_{number}_IP": name for number, name in enumerate(other_names, start=2)}
    peers = [mpirun.MpiPeer(address, group.nccl.mpirun.ssh_port) for address in placeholders]
    script = mpirun.render_job_script(job, group, [mpirun.LOCAL_PEER, *peers])
    substitutions = "".join(
        f'sed "s/{placeholder}/$({kubectl} get pod -l {manifests.JOB_LABEL}={name} '
        "-o 'jsonpath={..podIP}')/g\" |\n"
        for placeholder, name in placeholders.items()
    )
    return (
        f"cat <<'END OF LAUNCH' |\n{script}END OF LAUNCH\n"
        f"{substitutions}{kubectl} exec -i job/{first_name} -- bash\n"
    )
