"""Every hardware capture is used by a test, or is allowlisted with a reason."""

from tests.corpus import list_captures, needs_corpus
from tests.hardware.nvidia import test_gpu_captures
from tests.hardware.pci import test_pci_captures
from tests.hardware.rdma import test_captures

UNUSED = {
    "topo-*": "distances that nvidia-smi computes; the product reads the PCI tree itself",
    "lspci-tv-*": "a tree without the PCI classes by which the product identifies devices",
    "sysfs-pf-and-vf-handmade.txt": "synthetic, in formats that no kernel uses",
    "ofed_info-*": "the installed package; the product reads the loaded module's version",
    "mlxlink-*": "used by the tests of the mlxlink parser",
    "iblinkinfo-*": "describes the switches, not the node",
    "ibnetdiscover-*": "describes the switches, not the node",
}


def iterate_parametrized_paths():
    for module in (test_gpu_captures, test_pci_captures, test_captures):
        for name, test in vars(module).items():
            for mark in test.pytestmark if name.startswith("test_") and vars(test) else ():
                if mark.args[0] == ("path", "expect"):
                    yield from (capture.values[0] for capture in mark.args[1])


@needs_corpus
def test_every_capture_is_used_or_allowlisted():
    indexed = [
        c.values[0] for directory in ("nvidia-smi", "pci", "rdma") for c in list_captures(directory)
    ]
    allowlisted = {path for path in indexed if any(path.match(pattern) for pattern in UNUSED)}
    assert set(indexed) - set(iterate_parametrized_paths()) == allowlisted
