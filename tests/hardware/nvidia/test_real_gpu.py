"""Tests on a real GPU, if there is one, and on the stored run in reports/example."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import yaml

from pytest_fabric.hardware.snapshot import NodeSnapshot
from tests.running import CHECKOUT, run_pytest

EXAMPLE = CHECKOUT / "reports/example"


def load_initial_snapshot(run_directory):
    entries = map(json.loads, (run_directory / "evidence/journal.jsonl").read_text().splitlines())
    return NodeSnapshot(next(e["answer"] for e in entries if e["request"].get("moment") == "first"))


def assert_agrees_with_nvidia_smi(snapshot, xml):
    smi = ElementTree.fromstring(xml)
    assert (snapshot.driver.version, snapshot.driver.cuda) == (
        smi.findtext("driver_version"),
        smi.findtext("cuda_version"),
    )
    mode_names = {True: "Enabled", False: "Disabled"}
    for gpu, smi_gpu in zip(snapshot.gpus, smi.findall("gpu"), strict=True):
        actual = {
            "product_name": gpu.model,
            "uuid": gpu.uuid,
            "serial": gpu.serial,
            "vbios_version": gpu.vbios,
            "pci/pci_bus_id": f"0000{gpu.address.upper()}",
            "fb_memory_usage/total": f"{gpu.memory_bytes >> 20} MiB",
            "persistence_mode": mode_names[gpu.persistent],
            "mig_mode/current_mig": mode_names[gpu.uses_mig],
            "ecc_mode/current_ecc": mode_names[gpu.ecc_mode[0]],
            "ecc_errors/volatile/dram_uncorrectable": str(gpu.uncorrected_errors),
            "remapped_rows/remapped_row_unc": str(gpu.remapped_rows.uncorrectable),
            "gpu_power_readings/current_power_limit": f"{gpu.power_limit_watts:.2f} W",
            "gpu_power_readings/default_power_limit": f"{gpu.default_power_limit_watts:.2f} W",
            "pci/pci_gpu_link_info/pcie_gen/max_link_gen": str(gpu.pcie_generation),
            "pci/pci_gpu_link_info/link_widths/current_link_width": f"{gpu.pcie_width}x",
            "compute_mode": gpu.compute_mode.title(),
        }
        assert {path: smi_gpu.findtext(path) for path in actual} == actual


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_init_writes_a_target_that_this_machine_passes(cli, tmp_path):
    assert cli("init", "-o", "targets/mine.yaml").status == 0
    run = run_pytest(tmp_path, "--target=mine")
    assert run.verdict == "accepted", run.output
    xml = subprocess.run(["nvidia-smi", "-q", "-x"], capture_output=True, check=True).stdout
    assert_agrees_with_nvidia_smi(load_initial_snapshot(run.directory), xml)


def test_stored_readings_match_nvidia_smi():
    xml = (CHECKOUT / "tests/data/h100/example-smi-q.xml").read_bytes()
    assert_agrees_with_nvidia_smi(load_initial_snapshot(EXAMPLE), xml)


def test_stored_format_1_run_replays_identically(simulate):
    """Every later release must pass this, with the run directory unchanged or migrated."""
    stored = json.loads((EXAMPLE / "report.json").read_text())
    replay = simulate(EXAMPLE / "target.yaml", f"--fabric-replay={EXAMPLE}", simulated=False)
    assert (stored["format"], stored["simulated"], stored["verdict"]) == (1, False, "accepted")
    assert (replay.verdict, replay.report["simulated"]) == ("accepted", False), replay.output
    outcomes = {(r["check"], r["node"]): r["outcome"] for r in replay.report["results"]}
    assert all(outcomes[r["check"], r["node"]] == r["outcome"] for r in stored["results"])
    replayed = replay.report["measurements"]
    for measurement in stored["measurements"] + replayed:
        for threshold in measurement["floors"]:
            del threshold[
                "source"
            ]  # The file and line of the target, which is now the stored copy.
    assert replayed == stored["measurements"]


def test_stored_run_is_rejected_with_a_higher_threshold(simulate, tmp_path):
    target = yaml.safe_load((EXAMPLE / "target.yaml").read_text())
    target["nccl"]["tests"][0]["min_busbw"] = {"64M": 2.2}
    (tmp_path / "raised.yaml").write_text(yaml.safe_dump(target))
    replay = simulate("raised.yaml", f"--fabric-replay={EXAMPLE}", simulated=False)
    assert replay.verdict == "rejected"
    assert set(replay.get_results("failed")) == {("nccl.all_nodes", None)}, replay.output
