"""Tests with a real dstack server, CLI, sshd and mpirun. The shim and runner are fakes."""

import shutil
import signal
import subprocess
import time

import pytest

from pytest_fabric.backends.yaml_format import dump_yaml
from tests.backends.dstack.show_output import extract_configurations
from tests.lab import dstack, hung_ranks, software
from tests.lab.common import wait_until
from tests.real_hosts.harness import YIELD_WHEN_IDLE, SshHarness
from tests.running import FinishedRun, build_pytest_command, make_run_directory_path

pytestmark = pytest.mark.server
QUICK = "--fabric-level=quick"
NCCL_TESTS = [{"collective": "all_reduce", "min_busbw": {"2G": 170}}]
# With the CPU architecture set, the server does not query a registry for the image.
IMAGE = {"image": "localhost:5000/lab:1", "resources": {"cpu": "x86:1.."}}
FINAL_STATUSES = ("done", "failed", "terminated")


@pytest.fixture(scope="module")
def lab():
    if reason := dstack.get_skip_reason():
        pytest.skip(reason)
    with dstack.DstackLab(2) as lab:
        yield lab


class DstackHarness(SshHarness):
    def __init__(self, lab, directory, extends="crusoe-a100-dstack", **settings):
        lab.wait_until_idle()
        super().__init__(
            lab,
            directory,
            extends=extends,
            nodes=None,
            access={"ssh_config": None},
            nccl={"engine": "nccl-tests", "tests": NCCL_TESTS, "mpirun": {"mca": YIELD_WHEN_IDLE}},
            dstack={"fleet": dstack.FLEET, **IMAGE, **settings},
        )

    def start(self, *arguments, **keys):
        self.run_directory = make_run_directory_path(self.directory)
        command = build_pytest_command(
            self.run_directory, self.write_site_target(**keys), *arguments
        )
        return subprocess.Popen(
            self.lab.wrap_command(*command),
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # As in a background job.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        )

    def run(self, *arguments, **keys):
        with self.start(*arguments, **keys) as process:
            output = process.communicate(timeout=900)[0]
        return FinishedRun(process.returncode, output, self.run_directory)

    def is_running(self, command):
        time.sleep(0.2)
        listings = (self.lab.run_shell(node, "busybox ps -o args") for node in self.lab.nodes)
        return any(
            line.startswith(command) for listing in listings for line in listing.splitlines()
        )

    def wait_for_termination(self):
        wait_until(
            lambda: self.lab.list_tasks()[0]["status"] in FINAL_STATUSES, "the task to end", 300
        )
        wait_until(lambda: not self.is_running("sleep"), "the containers to exit")
        return self.lab.list_tasks()[0]


def assert_no_node_is_rejected(run, expected_text):
    assert (run.verdict, run.status) == ("incomplete", 1), run.output
    assert not run.get_results("failed")
    assert set(run.report["nodes"].values()) == {"incomplete"}
    assert {check for check, _, _ in run.get_findings("unknown")} == {"host.reachable"}
    assert all(
        expected_text in finding["found"] for _, _, finding in run.get_findings("unknown")
    ), run.output


def test_a_healthy_fleet_is_accepted_and_replays_the_same(lab, tmp_path):
    python_setup = "ln -s $(command -v python3) ~/snake; export PATH=$PATH:~ # only the task has it"
    harness = DstackHarness(lab, tmp_path, setup=python_setup)
    run = harness.run(access={"python": "snake"})
    assert (run.verdict, run.status) == ("accepted", 0), run.output
    assert run.report["nodes"] == {"rank0": "accepted", "rank1": "accepted"}

    task = lab.list_tasks()[0]
    assert task["status"] == "terminated"
    addresses = [
        job["job_submissions"][-1]["job_provisioning_data"]["internal_ip"] for job in task["jobs"]
    ]
    names = {
        instance["hostname"]: instance["name"]
        for instance in lab.list_fleets()[dstack.FLEET]["instances"]
    }
    for rank, address in enumerate(addresses):
        assert f"rank{rank} was the instance {names[address]} (" in " ".join(run.report["notes"])
    (cluster_run,) = (m for m in run.report["measurements"] if m["scope"] == "cluster")
    log = (run.directory / cluster_run["log"]).read_text()
    assert [log.count(f" {node} device ") for node in lab.nodes] == [8, 8]

    written = "".join(path.read_text() for path in run.directory.rglob("*") if path.is_file())
    assert f"{addresses[1]} slots=8" in written
    assert lab.token not in written + run.output
    assert "Host " not in (lab.home / ".dstack/ssh/config").read_text()

    replay = harness.run(f"--fabric-replay={run.directory}", access={"python": "snake"})
    assert replay.report["results"] == run.report["results"]
    assert set(replay.report["notes"]) > set(run.report["notes"])


def test_shown_task_downloads_software_and_measures_standalone(lab, tmp_path, cli):
    directories = {"/opt/hpcx": "hpcx", "/etc/crusoe/nccl_topo": "topology"}
    downloads = {
        directory: f"file://{lab.shared}/{name}.tar.gz" for directory, name in directories.items()
    }
    harness = DstackHarness(lab, tmp_path, "crusoe-a100-kubernetes", downloads=downloads)
    for directory, name in directories.items():
        path = lab.get_root("node1") / directory[1:]
        shutil.make_archive(lab.shared / name, "gztar", path.parent, path.name)
    task = extract_configurations(cli("show", "base").output)[-1]

    applied = lab.run("dstack", "apply", "-ydf", "-", text=dump_yaml(task))
    assert applied.returncode == 0, applied.stdout
    ended, log = harness.wait_for_termination(), lab.run("dstack", "logs", task["name"]).stdout
    assert ended["status"] == "done", log
    assert [log.count(f" {node} device ") for node in lab.nodes] == [8, 8]
    assert "Avg bus bandwidth" in log


def test_failed_setup_is_not_attributed_to_hardware(lab, tmp_path):
    on_rank_1 = '[ "$DSTACK_NODE_RANK" = 0 ] || curl -fsS file:///no-such.tbz'
    harness = DstackHarness(lab, tmp_path, setup=[on_rank_1, "true; true"])
    assert_no_node_is_rejected(harness.run(QUICK), "rank1 exited with status 37: curl: (37)")
    assert lab.list_tasks()[0]["status"] in FINAL_STATUSES


def test_task_stopped_during_nccl_is_not_attributed_to_hardware(lab, tmp_path):
    harness = DstackHarness(lab, tmp_path)
    software.install_nccl_tests(lab.get_root("node1"), hang=1)
    with harness.start("-k", "test_pair", skip={"nccl.single_node": "it takes time"}) as process:
        hung_ranks.wait_for_hang(lab.get_root("node1"), process)
        name = lab.list_tasks()[0]["run_spec"]["run_name"]
        lab.call_api("project/main/runs/stop", runs_names=[name], abort=True)
        output = process.communicate(timeout=900)[0]
    run = FinishedRun(process.returncode, output, harness.run_directory)
    assert (run.verdict, run.get_results("failed")) == ("incomplete", {}), output
    assert any(
        "the dstack task" in finding["found"] for _, _, finding in run.get_findings("unknown")
    ), output


def test_task_terminates_after_sigkill_during_setup(lab, tmp_path):
    harness = DstackHarness(lab, tmp_path, setup="sleep 86400", idle_timeout=15)
    with harness.start(QUICK) as process:
        try:
            # The idle timer starts at the first heartbeat.
            wait_until(lambda: harness.is_running("sleep 15") or process.poll(), "a heartbeat", 300)
            assert process.poll() is None, process.stdout.read()
        finally:
            process.kill()
    assert lab.list_tasks()[0]["status"] not in FINAL_STATUSES
    task = harness.wait_for_termination()
    log = lab.run("dstack", "logs", task["run_spec"]["run_name"]).stdout
    assert "No heartbeat from pytest-fabric for 15 s." in log


def test_rented_fleet_without_capacity_is_unknown_and_deleted(lab, tmp_path):
    run = DstackHarness(lab, tmp_path, apply_fleet=True).run(QUICK)
    assert_no_node_is_rejected(run, "no capacity")
    spec = lab.list_tasks()[0]["run_spec"]
    assert spec["run_name"] in str(spec["configuration"]["fleets"])
    events = [event["message"] for event in lab.call_api("events/list")]
    assert any(message.startswith("Fleet created") for message in events[:20])
    wait_until(lambda: list(lab.list_fleets()) == [dstack.FLEET], "the fleet to be deleted", 120)


def test_nothing_is_submitted_for_a_fleet_that_does_not_exist(lab, tmp_path):
    before = len(lab.list_tasks())
    run = DstackHarness(lab, tmp_path, fleet="typo").run()
    assert run.status == 4
    assert "dstack has no fleet typo" in run.output
    assert (len(lab.list_tasks()), list(lab.list_fleets())) == (before, [dstack.FLEET])
