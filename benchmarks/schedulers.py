"""Benchmarks a `quick` run through real Slurm and Kubernetes, on one and two lab nodes."""

from collections.abc import Iterator

from benchmarks.timing import QUICK, BenchmarkRow, BenchmarkRunner, BenchmarkSkippedError
from tests.backends.kubernetes.harness import NO_PROXY, KubernetesHarness, load_crds
from tests.backends.slurm.conftest import SlurmSite, install_fake_hardware
from tests.corpus import CORPUS
from tests.lab import kubernetes, slurm

_SIZES = ("--fabric-nodes=node[1-2]", "--fabric-nodes=node1")


def benchmark_slurm(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    if reason := slurm.get_skip_reason():
        raise BenchmarkSkippedError(reason)
    with slurm.SlurmLab() as lab:
        for node in lab.nodes:
            install_fake_hardware(lab, node)
        lab.start_slurm()
        target = SlurmSite(lab, runner.directory).write_target(
            "deepops-slurm", slurm={"container": None}
        )
        two, one = (runner.run_plugin(f"--target={target}", QUICK, nodes) for nodes in _SIZES)
    yield BenchmarkRow("`quick` through Slurm, 2 nodes", str(two), f"1 node: {one}")


def benchmark_kubernetes(runner: BenchmarkRunner) -> Iterator[BenchmarkRow]:
    if reason := kubernetes.get_skip_reason():
        raise BenchmarkSkippedError(reason)
    if not (CORPUS / "kubernetes").exists():
        raise BenchmarkSkippedError("needs the corpus, for the operators' CRDs")
    direct = ("env", *(f"{name}=" for name in NO_PROXY))
    with kubernetes.KubernetesLab(2, load_crds()) as lab:
        harness = KubernetesHarness(lab, runner.directory)
        harness.provision_nodes("oke-a100", {"node.kubernetes.io/instance-type": "BM.GPU4.8"})
        harness.wait_for_operators()
        target = harness.write_site_target(nodes=lab.nodes)
        # The first run warms the bytecode cache of the Kubernetes client.
        runner.run_plugin(target, QUICK, command_prefix=direct)
        two, one = (
            runner.run_plugin(target, QUICK, nodes, command_prefix=direct) for nodes in _SIZES
        )
    yield BenchmarkRow("`quick` through Kubernetes, 2 nodes", str(two), f"1 node: {one}")
