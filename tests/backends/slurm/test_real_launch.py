"""Tests the launcher against real Slurm and PMIx, with a fake pyxis."""

import json
import re
import shutil
from contextlib import closing, contextmanager

import pytest

from pytest_fabric.core.requests import (
    CollectiveRequest,
    CommandRequest,
    PreflightRequest,
    SizeSweep,
)
from pytest_fabric.runner.remote_executor import RemoteExecutor
from pytest_fabric.runner.target_loading import open_target
from pytest_fabric.workloads.collectives.parse.reader import parse_log
from tests.backends.slurm.conftest import assert_no_trace
from tests.lab import software
from tests.lab.common import wait_until
from tests.lab.slurm import CLEANUP_TIMEOUT_SECONDS
from tests.workloads.collectives.builtin_engine.harness import build_library
from tests.workloads.gpu_stress.fake_cuda import LIBRARIES as CUDA_LIBRARIES
from tests.workloads.gpu_stress.fake_cuda import install_cuda

pytestmark = pytest.mark.server

NODES = ("node1", "node2")
LIBRARIES = {"cuda": "libcuda.so.1", "nccl": "libnccl.so.2"}
COPY = 'cp /opt/nccl-tests/build/all_reduce_perf "$IMAGE/bin/"'


@pytest.fixture
def images(lab):
    directory = lab.shared / "site's images"
    directory.mkdir()
    directory.chmod(0o777)
    (lab.shared / "pyxis.log").write_text("")
    yield directory
    shutil.rmtree(directory)


def list_image_saves(lab):
    calls = map(json.loads, (lab.shared / "pyxis.log").read_text().splitlines())
    return [call for call in calls if "--container-save" in call]


@contextmanager
def open_prepared_executor(site, engine="nccl-tests", nccl=(), slurm=(), access=(), **container):
    """Yield the preflight response, and a function that executes further requests."""
    keys = {"slurm": {"container": container, **dict(slurm)}, "nodes": NODES, "access": access}
    target = site.write_target("deepops-slurm", nccl={"engine": engine, **dict(nccl)}, **keys)
    with closing(RemoteExecutor(open_target(str(target)), lambda *_: None)) as executor:

        def execute(*requests):
            responses = []
            executor.execute(requests, lambda _, response: responses.append(response))
            return responses

        yield execute(PreflightRequest(NODES, ("all_reduce",)))[0], execute


def get_preflight_error(site, **keys):
    with open_prepared_executor(site, **keys) as (response, _):
        assert response["problems"].keys() == set(NODES), response
        return " ".join(response["problems"]["node1"])


def test_an_image_is_prepared_once_and_again_when_its_commands_change(site, lab, images):
    recipe = {"image": "nvcr.io/nvidia/pytorch:21.09-py3", "folder": images, "room": "1G"}
    for commands, built in (([COPY], 1), ([COPY], 1), ([COPY, "true"], 2)):
        with open_prepared_executor(site, prepare=commands, **recipe) as (response, _):
            assert response["problems"] == {}
            assert response["looks"]["node2/all_reduce"].startswith("/run/containers/")
        assert len(list_image_saves(lab)) == built
    cached = sorted(images.iterdir())
    assert [path.suffix for path in cached] == [".sqsh", ".sqsh"]

    with open_prepared_executor(site, prepare=[COPY, ":"], keep=False, **recipe) as (response, _):
        assert response["problems"] == {}
        assert len(list(images.glob("*/*.sqsh"))) == 1
    wait_until(lambda: sorted(images.iterdir()) == cached, "this run's image to be removed")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"prepare": ["echo no compiler >&2; false", COPY]}, "no compiler.*container.prepare"),
        ({"image": "nvcr.io/nvidia/nothing"}, "failed to import.*slurm.container.image"),
        ({"image": "/images/base.sqsh"}, "cannot read /images/base.sqsh.*slurm.container.image"),
        ({"folder": "/etc"}, "cannot write to /etc: Permission denied"),
        ({"folder": "/tmp"}, "cannot read the login node's /tmp"),
        ({"room": "900T"}, "free, and the image may take 900 TB"),
    ],
)
def test_failed_image_build_is_explained_and_cleaned_up(site, lab, images, keys, words):
    message = get_preflight_error(
        site, **{"prepare": [COPY], "folder": images, "room": "1G", **keys}
    )
    assert re.search(words, message), message
    wait_until(lambda: not any(images.iterdir()), "the temporary image to be removed")
    assert not lab.run_on_head("find /tmp -maxdepth 1 -name '.pytest-fabric*'")


def test_the_program_must_be_in_the_prepared_image(site, images):
    keys = {"prepare": ["true"], "folder": images, "room": "1G"}
    message = get_preflight_error(site, nccl={"programs": "/workspace"}, **keys)
    assert "in the image, all_reduce_perf is not in /workspace" in message


def build_single_rank_request(**env):
    return CollectiveRequest(
        (NODES,), "all_reduce", SizeSweep(8, 8), 1, env, iterations=1, warmup=0
    )


def test_steps_on_the_same_nodes_overlap_and_their_variables_stay_text(site):
    special_characters = "a b'$(id);\"c"
    with open_prepared_executor(site) as (_, execute):
        responses = execute(
            build_single_rank_request(NCCL_TOPO_FILE=special_characters),
            build_single_rank_request(NCCL_IB_HCA="mlx5_1"),
        )
    runs = [response["runs"][0] for response in responses]
    assert [run["status"] for run in runs] == [0, 0]
    assert sum(special_characters in run["log"] for run in runs) == 1


@pytest.mark.usefixtures("hanging")
def test_hung_step_is_terminated_and_job_continues(site, lab):
    with open_prepared_executor(site, nccl={"timeout": 4}, slurm={"container": None}) as (
        _,
        execute,
    ):
        (response,) = execute(build_single_rank_request())
        assert response["runs"][0]["stopped"] == "timeout"
        wait_until(
            lambda: "_perf" not in str(lab.list_processes("node1")),
            "the ranks to end",
            CLEANUP_TIMEOUT_SECONDS,
        )
        assert lab.list_job_states() == ["RUNNING"]


def test_an_unknown_mpi_plugin_is_named(site):
    assert "Check slurm.mpi" in get_preflight_error(site, slurm={"mpi": "pmix_v9"})


def test_the_built_in_engine_runs_in_the_image_with_staged_libraries(site, lab, images, tmp_path):
    stage = [build_library(name, tmp_path / file) for name, file in LIBRARIES.items()]
    directories = {"FAKE_GROUPS": str(images), "FAKE_CONTEXTS": str(images)}
    with open_prepared_executor(site, "builtin", access={"stage": stage}) as (response, execute):
        assert response["problems"] == {}
        (measured,) = execute(build_single_rank_request(**directories))
    assert "pytorch:21.09-py3" in (lab.shared / "pyxis.log").read_text()
    assert parse_log(measured["runs"][0]["log"].splitlines()).valid, measured
    assert_no_trace(lab)


def test_idle_container_ranks_terminate_before_host_load(site, images, tmp_path):
    stage = [build_library(name, tmp_path / file) for name, file in LIBRARIES.items()]
    directories = {"FAKE_GROUPS": str(images), "FAKE_CONTEXTS": str(images)}
    with open_prepared_executor(site, "builtin", access={"stage": stage}) as (_, execute):
        execute(build_single_rank_request(**directories))
        ranks = " ".join(f"/proc/{path.suffix[1:]}" for path in images.glob("*.[0-9]*"))
        script = f"for rank in {ranks}; do grep -ls libnccl $rank/maps; done; echo looked"
        (response,) = execute(CommandRequest("node1", script, "test", 1, False, 60))
    assert ranks
    assert response["stdout"] == "looked\n"


def test_a_burn_in_runs_in_a_job_that_outlasts_it(site, lab):
    for node in NODES:
        install_cuda(lab.get_root(node))
    keys = {
        "nodes": NODES,
        "slurm": {"container": None},
        "load": {"matrix_time": "50ms", "burn_in": {"duration": "2s"}},
        "skip": {"nccl.*": "only the burn-in's all-reduce matters here"},
    }
    try:
        run = site.run("deepops-slurm", "--fabric-level=burn-in", "-k", "burn_in", **keys)
    finally:
        for node in NODES:
            for library in CUDA_LIBRARIES:
                (lab.get_root(node) / "lib" / library).unlink()
    assert run.verdict == "partial", run.output
    assert ("load.burn_in_gpus", "node2") in run.get_results("passed")
    assert "TimeLimit=01:01:00" in lab.run_on_head("scontrol --oneliner show job")


def test_an_image_without_python_names_the_key(site):
    assert "slurm.container.python" in get_preflight_error(site, engine="builtin", python="python0")


def test_without_rdma_thresholds_follow_the_interface_rate(site, lab):
    for node in NODES:
        software.install_nccl_tests(lab.get_root(node), sockets=1, fabric=1.1)
    try:
        keys = {
            "nodes": NODES,
            "slurm": {"cpus_per_task": 2},
            "expect": {"ethernet": {"eth0": {"rate": 10}}},
        }
        run = site.run("deepops-slurm-ethernet", **keys)
    finally:
        for node in NODES:
            software.install_nccl_tests(lab.get_root(node))
    assert run.verdict == "accepted", run.output
