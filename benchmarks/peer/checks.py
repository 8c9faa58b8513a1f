"""The `quick` checks of crusoe-a100, written for pytest-testinfra with few commands.

A check sends one command for all its devices. Those that do not apply to a VM are omitted.
"""

import re
import time
from xml.etree import ElementTree

import pytest

PORTS = "/sys/class/infiniband/mlx5_[1-8]"
GPU_DEVICES = "$(grep -l 0x0302 /sys/bus/pci/devices/*/class | sed s/class$//)"
TOPOLOGY = "/etc/crusoe/nccl_topo/a100-80gb-sxm-ib-cloud-hypervisor.xml"
HPCX = ". /opt/hpcx/hpcx-init.sh && hpcx_load"
FIRST_VALUES = {}


def run_lines(host, command):
    return host.check_output(command).splitlines()


def query_gpus(host, fields, query="gpu"):
    return run_lines(
        host, f"/opt/nvidia-smi --query-{query}={fields} --format=csv,noheader,nounits"
    )


def read_pci_files(host, *files):
    names = " ".join(f"$device/{file}" for file in files)
    command = f"for device in {GPU_DEVICES} {PORTS}/device; do paste {names}; done"
    return [line.split("\t") for line in run_lines(host, command)]


def read_topology(host):
    return ElementTree.fromstring(host.file(TOPOLOGY).content_string)


def test_reachable(host):
    assert host.run("true").succeeded


def test_clock(host):
    assert abs(float(host.check_output("date +%s")) - time.time()) < 10


def test_stuck_tasks(host):
    assert "D" not in host.check_output("ps -eo state=").split()


def test_locked_memory(host):
    assert host.check_output("ulimit -l") == "unlimited"


def test_disk_space(host):
    assert int(run_lines(host, "df --output=pcent /")[1].strip(" %")) < 99


@pytest.mark.parametrize(
    "pattern", ["Hardware Error", "NVRM: Xid", "SXid", "AER:", "mlx5_core.*err"]
)
def test_kernel_log(host, pattern):
    with host.sudo():
        assert not re.search(pattern, host.check_output("cat /dev/kmsg"))


@pytest.mark.parametrize(
    "command",
    [
        "uname -r; cat /etc/os-release",
        "cat /proc/driver/nvidia/version",
        "/opt/nvidia-smi --query-gpu=name,vbios_version --format=csv,noheader",
        "ls /sys/bus/pci/devices",
        f"cat {PORTS}/fw_ver",
        "cat /opt/hpcx/VERSION",
        f"sha256sum {TOPOLOGY}",
    ],
)
def test_uniform(host, command):
    output = host.check_output(command)
    assert FIRST_VALUES.setdefault(command, output) == output


@pytest.mark.parametrize(
    "command",
    [
        "cat /proc/sys/kernel/random/boot_id",
        "/opt/nvidia-smi --query-gpu=uuid --format=csv,noheader",
        f"cat {PORTS}/node_guid",
    ],
)
def test_distinct(host, command):
    assert all(FIRST_VALUES.setdefault(line, host) is host for line in run_lines(host, command))


def test_driver_loaded(host):
    assert host.file("/proc/driver/nvidia/version").exists


def test_driver_version(host):
    assert tuple(map(int, query_gpus(host, "driver_version")[0].split("."))) >= (535, 104)


def test_gpu_count(host):
    assert len(query_gpus(host, "index")) == 8


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("name", "NVIDIA A100-SXM4-80GB"),
        ("memory.total", "81920"),
        ("ecc.mode.current,ecc.mode.pending", "Enabled, Enabled"),
        ("ecc.errors.uncorrected.volatile.total", "0"),
        ("gpu_recovery_action", "None"),
        ("clocks_throttle_reasons.hw_slowdown", "Not Active"),
        ("compute_mode", "Default"),
        ("mig.mode.current", "Disabled"),
        ("mig.mode.pending", "Disabled"),
    ],
)
def test_gpu(host, fields, expected):
    assert query_gpus(host, fields) == [expected] * 8


def test_remapped_rows(host):
    fields = "remapped_rows.pending,remapped_rows.failure"
    assert query_gpus(host, fields, "remapped-rows") == ["No, No"] * 8


def test_temperature(host):
    assert max(map(int, query_gpus(host, "temperature.gpu"))) < 85


@pytest.mark.parametrize(
    "fields",
    ["power.limit,power.default_limit", "clocks.applications.gr,clocks.default_applications.gr"],
)
def test_not_below_the_default(host, fields):
    for line in query_gpus(host, fields):
        current, default = map(float, line.split(","))
        assert current >= default


def test_nvlinks_are_up(host):
    assert sum("GB/s" in line for line in run_lines(host, "/opt/nvidia-smi nvlink -s")) == 96


def test_nvlink_speed(host):
    assert host.check_output("/opt/nvidia-smi nvlink -s").count("25 GB/s") == 96


def test_nvlink_errors(host):
    assert host.check_output("/opt/nvidia-smi nvlink -e").count("Recovery Errors: 0") == 96


@pytest.mark.parametrize("attribute", ["width", "speed"])
def test_pcie_link(host, attribute):
    links = read_pci_files(host, f"current_link_{attribute}", f"max_link_{attribute}")
    assert len(links) == 16
    # An idle GPU lowers its link speed.
    assert all(current == maximum for current, maximum in links[8:])


def test_rdma_devices(host):
    assert {f"mlx5_{n}" for n in range(1, 9)} <= set(host.file("/sys/class/infiniband").listdir())


@pytest.mark.parametrize(
    ("file", "expected"), [("state", "ACTIVE"), ("link_layer", "InfiniBand"), ("rate", "200 Gb")]
)
def test_rdma_ports(host, file, expected):
    assert host.check_output(f"cat {PORTS}/ports/1/{file}").count(expected) == 8


def test_gpudirect(host):
    assert host.file("/sys/module/nvidia_peermem").is_directory


def test_hpcx_loads(host):
    assert host.run(HPCX).succeeded


def test_hpcx_components(host):
    assert "/opt/hpcx" in host.check_output(
        f"{HPCX} && command -v mpirun && mpirun --version && ucx_info -v"
    )


def test_topology_file(host):
    assert read_topology(host).tag == "system"


def test_topology_devices(host):
    bus_ids = {
        element.get("busid") for element in read_topology(host).iter("pci") if len(element) == 0
    }
    assert bus_ids <= set(host.file("/sys/bus/pci/devices").listdir())


def test_topology_numa(host):
    in_file = {cpu.get("numaid") for cpu in read_topology(host).iter("cpu")}
    assert {numa for (numa,) in read_pci_files(host, "numa_node")} <= {*in_file, "-1"}


def test_topology_locality(host):
    for switch in read_topology(host).findall("cpu/pci"):
        assert len({element.get("class") for element in switch}) == 2


def test_nccl_hca(host):
    assert len(set(host.file("/sys/class/infiniband").listdir()) - {"mlx5_0"}) == 8
