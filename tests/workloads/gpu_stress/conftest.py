import shutil
from contextlib import ExitStack

import pytest

from pytest_fabric.backends.local.transport import LocalTransport
from pytest_fabric.rpc.pool import AgentPool
from pytest_fabric.workloads.gpu_stress.collect import is_stress_request
from tests.lab.hardware import install_nvml
from tests.workloads.gpu_stress.fake_cuda import LIBRARIES, install_cuda


@pytest.fixture
def create_agent_site(create_site, tmp_path, monkeypatch):
    """Create one node on which the real agent runs GPU stress, with fake NVIDIA libraries."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is needed to build the fake libcuda")

    def create(fault=None, gpus=2, libraries=LIBRARIES, load=(), expect=(), **keys):
        site = create_site(
            nodes="gpu01",
            expect={"gpus": {"count": gpus}, **dict(expect)},
            load={"matrix_time": "50ms", **dict(load)},
            nccl={"libraries": tmp_path / "lib"},
            **keys,
        )
        machine = site.machines["gpu01"]
        install_nvml(tmp_path, machine.nvml)
        install_cuda(tmp_path, libraries)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))
        last = machine.gpus[-1].get("MigDevices", machine.gpus)[-1]
        monkeypatch.setenv("FAKE_FAULT", f"{fault}@{last['UUID']}")
        agents = AgentPool(LocalTransport(None), site.target.hosts, site.target.settings.access)
        exit_stack.callback(agents.close)
        site.modify_response = lambda r, response: (
            agents.probe(r.node, r.sections) if is_stress_request(r) else response
        )
        return site

    with ExitStack() as exit_stack:
        yield create
