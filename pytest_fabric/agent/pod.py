"""Maps the RDMA device names of a pod that was allocated virtual functions.

The kernel's names for them differ by node and by run. The target calls them vf0, vf1 and so on, in
the order of their PCI addresses.
"""

import os
from typing import Dict

from pytest_fabric.agent.files import list_directory_or_empty

VIRTUAL_FUNCTIONS_VARIABLE = "PYTEST_FABRIC_VIRTUAL_FUNCTIONS"  # It is set in such a pod.
PREFIX = "vf"
DEVICES = "/sys/class/infiniband"


def get_kernel_names() -> Dict[str, str]:
    """Return each device's kernel name by its name in the target. Outside a pod they are equal."""
    names = list(list_directory_or_empty(DEVICES))
    if VIRTUAL_FUNCTIONS_VARIABLE not in os.environ:
        return {name: name for name in names}
    # The pod may see the host's devices too, but only its own have a network interface.
    assigned = [name for name in names if list_directory_or_empty(f"{DEVICES}/{name}/device/net")]
    assigned.sort(key=lambda name: os.path.basename(os.path.realpath(f"{DEVICES}/{name}/device")))
    return {f"{PREFIX}{number}": name for number, name in enumerate(assigned)}


def can_open(kernel_name: str) -> bool:
    """Return whether the uverbs device is accessible; sysfs lists the device even if it is not."""
    files = list_directory_or_empty(f"{DEVICES}/{kernel_name}/device/infiniband_verbs")
    return any(os.access(f"/dev/infiniband/{file}", os.R_OK | os.W_OK) for file in files)


def substitute_kernel_names(environment: Dict[str, str]) -> Dict[str, str]:
    """Replace names such as "=vf0:1" in NCCL_IB_HCA with the kernel's device names."""
    setting = environment.get("NCCL_IB_HCA", "")
    if not setting.startswith(f"={PREFIX}"):
        return environment
    names = get_kernel_names()
    ports = (port.partition(":") for port in setting[1:].split(","))
    resolved = ",".join(names.get(name, name) + colon + number for name, colon, number in ports)
    return {**environment, "NCCL_IB_HCA": f"={resolved}"}
