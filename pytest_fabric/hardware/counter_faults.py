"""Faults that make error counters grow under load."""

from pytest_fabric.hardware.rdma.faults import ROCE_TARGET
from pytest_fabric.simulator.fault_registry import register_fault
from pytest_fabric.simulator.machine import ABSENT, Raw, SimulatedMachine


@register_fault("nvlink-crc-under-load", "load.nvlink_errors", required_keys="gpus.nvlinks")
def inject_nvlink_crc_under_load(machine: SimulatedMachine, gpu: Raw) -> None:
    """An NVLink counts 50 million CRC and replay errors under load; NVLink 5, symbol errors."""
    index = machine.gpus.index(gpu)

    def add_errors(loaded: SimulatedMachine) -> None:
        for counter in ("crc", "replay", "symbol"):
            if isinstance(counts := loaded.gpus[index][f"NvLinkErrors({counter})"], list):
                counts[-1] += 50_000_000

    machine.load_effects.append(add_errors)


@register_fault("pcie-aer-under-load", "load.pcie_errors", target="dgx-a100")
def inject_pcie_aer_under_load(machine: SimulatedMachine, gpu: Raw) -> None:
    """A GPU counts millions of correctable and 500 non-fatal PCIe errors; in a VM, only replays."""
    index, address = machine.gpus.index(gpu), machine.get_gpu_address(gpu)

    def add_errors(loaded: SimulatedMachine) -> None:
        loaded.gpus[index]["PcieReplayCounter"] = 9_000_000
        if (device := loaded.pci[address])["aer_dev_correctable"] != ABSENT:
            device["aer_dev_correctable"] = "TOTAL_ERR_COR 9000000"
            device["aer_dev_nonfatal"] = "TOTAL_ERR_NONFATAL 500"

    machine.load_effects.append(add_errors)


@register_fault("roce-loss-under-load", "load.port_errors", target=ROCE_TARGET)
def inject_roce_loss_under_load(machine: SimulatedMachine, port: str) -> None:
    """A port counts millions of sequence errors and ACK timeouts under load."""
    counts = {
        "hw_counters/packet_seq_err": "4000000",
        "hw_counters/local_ack_timeout_err": "2000000",
    }
    machine.load_effects.append(lambda loaded: loaded.rdma[port].update(counts))


@register_fault("row-remap-under-load", "load.remapped_rows")
def inject_row_remap_under_load(machine: SimulatedMachine, gpu: Raw) -> None:
    """A GPU marks a memory row for remapping under load, after correctable errors."""
    index = machine.gpus.index(gpu)
    correctable, uncorrectable, _, failed = gpu["RemappedRows"]
    rows = [correctable + 1, uncorrectable, 1, failed]
    machine.load_effects.append(lambda loaded: loaded.gpus[index].update(RemappedRows=rows))
