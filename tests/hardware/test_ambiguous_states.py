"""Node states that no capture covers, and that are easy to misclassify."""

import pytest

from pytest_fabric.simulator.faults import FAULTS
from pytest_fabric.workloads.idle import describe_gpu_usage
from tests.lab.hardware import needs_gcc

pytestmark = needs_gcc
DENIED = {"error": "NoPermission"}


@pytest.mark.parametrize(("sees_all", "outcome"), [(True, "failed"), (False, "passed")])
def test_gpus_stay_registered_after_the_fabric_manager_ends(make_harness, sees_all, outcome):
    harness = make_harness(extends="hgx-h100")
    harness.machine.processes.update(running=[], sees_all=sees_all)
    harness.read_node()
    assert harness.get_result("driver.fabric_manager").outcome == outcome


def test_a_lost_gpu_on_a_board_with_nvswitches_is_one_finding(make_harness):
    harness = make_harness(extends="hgx-h100")
    harness.machine.processes.update(running=[], sees_all=False)
    FAULTS["gpu-lost"].inject(harness.machine, harness.machine.gpus[0])
    harness.read_node()
    assert harness.list_findings() == {("gpu.responds", "failed"): ["GPU0"]}


def test_inactive_nvswitch_links_fail_without_expectations(make_harness):
    harness = make_harness(extends="dgx-a100")
    board = harness.machine
    harness = make_harness(description="no expectations")
    harness.machine.pci, harness.machine.acs, harness.machine.nvml = (
        board.pci,
        board.acs,
        board.nvml,
    )
    harness.machine.gpus[6]["NvLinkState"] = [0] * 12
    harness.read_node()
    assert harness.list_findings() == {("nvlink.links", "failed"): ["GPU6"]}


def test_a_rack_gpu_outside_the_fabric_does_not_pass(make_harness):
    harness = make_harness(extends="gb200-nvl72")
    harness.machine.gpus[1]["GpuFabricInfo"]["state"] = 0
    harness.read_node()
    assert harness.list_findings() == {("nvlink.fabric", "unknown"): ["GPU1"]}


def test_the_summary_of_fabric_health_counts_where_no_flag_explains_it(make_harness):
    harness = make_harness(extends="hgx-b200")
    harness.machine.gpus[1]["GpuFabricInfo"]["healthSummary"] = 3
    harness.read_node()
    assert harness.get_result("nvlink.fabric").findings[0].found == "limited capacity"


@pytest.mark.parametrize(("sees_all", "severity"), [(True, "failed"), (False, "warning")])
def test_a_container_may_be_given_only_some_gpus(make_harness, sees_all, severity):
    harness = make_harness(description="no expectations")
    address = harness.machine.get_gpu_address(harness.machine.nvml["gpus"].pop())
    harness.machine.nvml["Count"] -= 1
    harness.machine.processes["sees_all"] = sees_all
    harness.read_node()
    assert harness.list_findings() == {("gpu.responds", severity): [address]}


@pytest.mark.parametrize(
    ("oldest", "hours", "banner", "outcome"),
    [
        (0, 2, False, "passed"),
        (5120, 2, True, "passed"),
        (5120, 2, False, "unknown"),
        (5120, 25, False, "warning"),
    ],
)
def test_wrapped_kernel_log_does_not_pass(make_harness, oldest, hours, banner, outcome):
    harness = make_harness(extends="hgx-h100")
    harness.machine.host["/proc/uptime"] = f"{hours * 3600}.00 1.00"
    if banner:
        harness.machine.log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri May 31")
    harness.read_node().response["kernel"]["found"]["first"] = f"6,{oldest},9000,-;eth0: link up"
    assert harness.get_result("gpu.xid").outcome == outcome


def test_usage_under_mig_is_read_from_the_instances(make_harness):
    harness = make_harness(extends="dgx-a100-mig")
    for gpu in harness.machine.gpus:
        gpu.update({"ComputeRunningProcesses": DENIED, "MemoryInfo(v2)": DENIED})
        for device in gpu["MigDevices"]:
            device.update(
                {"ComputeRunningProcesses": [], "MemoryInfo(v2)": {"total": 9, "used": 1}}
            )
    harness.machine.gpus[1]["MigDevices"][-1]["ComputeRunningProcesses"] = [77]
    assert [describe_gpu_usage(gpu) for gpu in harness.read_node().gpus[:2]] == [
        None,
        "process 77 is on it",
    ]


def test_dual_port_adapter_error_fails_its_fabric_port(make_harness):
    harness = make_harness(extends="hgx-h100")
    harness.machine.rdma["mlx5_0:2"] = dict(harness.machine.rdma["mlx5_0:1"])
    FAULTS["nic-firmware-error"].inject(harness.machine, "mlx5_0:1")
    harness.read_node()
    assert list(harness.list_findings()) == [("rdma.kernel_log", "failed")]


def test_gid_entry_with_only_the_subnet_prefix_is_empty(make_harness):
    harness = make_harness(extends="hgx-h100-roce")
    for port in harness.machine.rdma.values():
        port["gids"]["9"] = {"gid": "fe80" + ":0000" * 7, "type": None, "netdev": None}
    harness.read_node()
    assert harness.get_result("rdma.gids").outcome == "passed"


def test_inbox_driver_version_is_not_ofed(make_harness):
    harness = make_harness(extends="hgx-h100", expect={"rdma": {"ofed": ">=5.0"}})
    harness.machine.host["/sys/module/mlx5_core/version"] = "5.0-0"
    harness.read_node()
    assert list(harness.list_findings()) == [("rdma.ofed", "failed")]


def test_down_bond_member_under_a_vlan_fails(make_harness):
    harness = make_harness(expect={"ethernet": {"vlan7": {"rate": 100}}})
    network = harness.machine.network
    network["bond0"] = {**network["eth0"], "legs": ["eth0"]}
    network["vlan7"]["legs"], network["eth0"]["operstate"] = ["bond0"], "down"
    harness.read_node()
    assert harness.get_result("rdma.ethernet").findings[0].found == "eth0 down"


def test_gpu_outlier_has_the_code_of_its_attribute(make_harness):
    harness = make_harness(description="no expectations")
    harness.machine.gpus[1]["VbiosVersion"] += ".1"
    harness.machine.gpus[2].update(Name="NVIDIA A800-SXM4-80GB", VbiosVersion="92.00.A4.00.01")
    harness.read_node()
    codes = {finding.device: finding.code for finding in harness.get_result("gpu.uniform").findings}
    assert codes == {"GPU1": "differs-vbios", "GPU2": "differs-model"}
