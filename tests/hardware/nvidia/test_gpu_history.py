"""GPU readings at idle, read by the agent from the fake NVML library."""

import shutil

import pytest

from pytest_fabric.agent import probe
from pytest_fabric.hardware import counter_rules
from pytest_fabric.hardware.probing import COUNTER_SECTIONS
from pytest_fabric.hardware.snapshot import NodeSnapshot
from tests.lab.hardware import needs_gcc

pytestmark = needs_gcc


@pytest.mark.parametrize(("row_count", "outcome"), [(8, "passed"), (9, "failed"), (200, "failed")])
def test_uncorrectable_remapped_rows_are_limited(make_harness, row_count, outcome):
    harness = make_harness(extends="hgx-h100")
    harness.machine.gpus[3]["RemappedRows"] = [0, row_count, 0, 0]
    harness.read_node()
    assert harness.get_result("gpu.remapped_rows").outcome == outcome


@pytest.mark.parametrize(("failed_count", "outcome"), [(0, "warning"), (1, "failed")])
def test_old_nvlink5_recovery_fails_only_if_unsuccessful(make_harness, failed_count, outcome):
    harness = make_harness(extends="hgx-b200")
    harness.machine.gpus[3]["NvLinkErrors(recovery)"][5] = 1
    harness.machine.gpus[3]["NvLinkErrors(failed_recovery)"][5] = failed_count
    harness.read_node()
    assert harness.get_result("nvlink.errors").outcome == outcome


@pytest.mark.parametrize(
    ("samples", "outcome"),
    [
        ([0x9, 0x1], "passed"),
        ([0x8, 0x8, 0x1, 0x8], "passed"),
        ([0x8], "failed"),
        ([0x88, 0x1], "failed"),  # The power brake is a cause, not a P-state change.
    ],
)
def test_hw_slowdown_without_cause_must_persist(make_harness, samples, outcome):
    harness = make_harness(extends="hgx-h100")
    harness.machine.gpus[3]["CurrentClocksThrottleReasons"] = samples
    harness.read_node()
    assert harness.get_result("gpu.slowdown").outcome == outcome


@pytest.mark.parametrize("lacking", [[], ["nvmlDeviceGetGpuFabricInfoV"]])
def test_cluster_uuid_with_zero_bytes_is_read_whole(make_harness, lacking):
    cluster_uuid = "00ff0000-0000-4000-8000-0000000000c1"
    harness = make_harness(extends="gb200-nvl72")
    for gpu in harness.machine.gpus:
        gpu["GpuFabricInfo"]["clusterUuid"] = cluster_uuid
    assert {gpu.nvlink_domain.cluster_uuid for gpu in harness.read_node(lacking).gpus} == {
        cluster_uuid
    }
    assert harness.get_result("nvlink.fabric").outcome == "passed"


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_real_gpu_counters_are_readable_and_stable_at_idle():
    sections = {"nvml": COUNTER_SECTIONS["nvml"], "pci": COUNTER_SECTIONS["pci"]}
    initial = NodeSnapshot(probe.read_sections({"nvml": {"read": "nvml"}}, 60, None))
    before, after = (NodeSnapshot(probe.read_sections(sections, 60, None)) for _ in range(2))
    for gpu, old, new in zip(initial.gpus, before.gpus, after.gpus, strict=True):
        devices = before.pci[gpu.address], after.pci[gpu.address]
        assert counter_rules.check_pcie_counters(devices, (old, new), 1) == []
        assert list(counter_rules.check_memory_repairs(gpu, old, new)) == []
        if any(gpu.nvlinks.values()):
            assert list(counter_rules.check_nvlink_counters(old, new, 1)) == []
