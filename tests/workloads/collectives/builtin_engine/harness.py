"""Runs the built-in engine on real sshd servers, with a fake libcuda and libnccl."""

import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_fabric.config.loader import load_target
from pytest_fabric.core.requests import CollectiveRequest, PreflightRequest, SizeSweep
from pytest_fabric.runner.remote_executor import RemoteExecutor
from pytest_fabric.workloads.collectives.builtin_result import parse_run_response
from tests.running import write_target

NODES = ("gpu01", "gpu02", "gpu03", "gpu04")
PAIR = NODES[:2]


def build_library(name, library, *options):
    library.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", *options, "-o", library, source], check=True)
    return library


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def get_parent_pid(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class EngineHarness:
    """Only gpu02 has FAKE_FAULTY. libcuda is on every node's path, and libnccl on none."""

    def __init__(self, directory, servers):
        self.directory = directory
        self.servers = servers
        self.driver = build_library("cuda", directory / "lib/libcuda.so.1").parent
        self.nccl = build_library("nccl", directory / "nccl/libnccl.so.2")
        self.contexts, self.temporary_directory = directory / "contexts", directory / "tmp"
        for path in (self.contexts, self.temporary_directory, directory / "groups"):
            path.mkdir()
        self.env = {
            "LD_LIBRARY_PATH": self.driver,
            "FAKE_CONTEXTS": self.contexts,
            "FAKE_GROUPS": directory / "groups",
            "TMPDIR": self.temporary_directory,
        }
        self.nodes = {
            node: servers.start(
                node, env=self.env | ({"FAKE_FAULTY": 1} if node == "gpu02" else {})
            )
            for node in NODES
        }

    def list_rank_pids(self):
        """Return the PIDs of the processes that have a CUDA context."""
        pids = (int(path.suffix[1:]) for path in self.contexts.iterdir())
        return set(filter(self._has_driver_loaded, pids))

    def _has_driver_loaded(self, pid):
        """Return whether `pid` has libcuda mapped; the PID of an exited rank can be reused."""
        try:
            return bytes(self.driver) in Path(f"/proc/{pid}/maps").read_bytes()
        except OSError:
            return False

    def write_target(self, access=(), nccl=(), **keys):
        access = {"ssh_config": self.servers.ssh_config, **dict(access)}
        nccl = {"engine": "builtin", "libraries": self.nccl, "timeout": 60, **dict(nccl)}
        return write_target(
            self.directory, **{"nodes": NODES, "access": access, "nccl": nccl, **keys}
        )

    @contextmanager
    def open_cluster(self, **keys):
        cluster = EngineExecutor(load_target(str(self.write_target(**keys))))
        try:
            yield cluster
        finally:
            cluster.close()


class EngineExecutor(RemoteExecutor):
    def __init__(self, target):
        super().__init__(target, lambda *_: None)
        self.target = target

    def send_requests(self, *requests):
        responses = {}
        self.execute(requests, lambda request, response: responses.update({id(request): response}))
        return [responses[id(request)] for request in requests]

    def prepare(self, nodes=PAIR):
        return self.send_requests(PreflightRequest(tuple(nodes), ("all_reduce",)))[0]

    def measure_runs(self, **changes):
        (response,) = self.send_requests(build_request(**changes))
        assert response.get("engine") == "builtin", response
        return response["runs"]


def build_request(**changes):
    default = CollectiveRequest(
        (PAIR,), "all_reduce", SizeSweep(8, 1 << 15, 16), 1, {}, iterations=2, warmup=1
    )
    return replace(default, **changes)


def parse_run_log(run):
    return parse_run_response(run, run["log"].splitlines())


def get_rank_pids(run):
    return [rank.pid for rank in parse_run_log(run).runs[0].devices]
