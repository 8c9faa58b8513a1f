"""Converts lspci's output to the contents of sysfs files."""

import re

_CLASSES = {
    "3D controller": "0x030200",
    "VGA compatible controller": "0x030000",
    "Infiniband controller": "0x020700",
    "Ethernet controller": "0x020000",
    "PCI bridge": "0x060400",
    "Bridge": "0x068000",
}
_VENDORS = {"NVIDIA": "0x10de", "Mellanox": "0x15b3"}
_ACS_BITS = ("SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd")


def make_pci_device(kind, vendor):
    return {"above": [], "class": kind, "vendor": vendor, "numa_node": "-1"}


def _parse_device(title, body):
    kind, _, name = title.partition(": ")
    device = make_pci_device(
        _CLASSES.get(kind, "0xff0000"), _VENDORS.get(name.split()[0], "0x8086")
    )
    if numa := re.search(r"NUMA node: (\d+)", body):
        device["numa_node"] = numa[1]
    for register, prefix in (("LnkCap", "max"), ("LnkSta", "current")):
        if link := re.search(rf"{register}:.*Speed (?:([\d.]+)GT/s|unknown).*Width x(\d+)", body):
            speed = f"{float(link[1])} GT/s PCIe" if link[1] else "Unknown"
            device.update({f"{prefix}_link_speed": speed, f"{prefix}_link_width": link[2]})
    return device


def from_lspci(path):
    """Return the devices and their ACS control registers, from plain or -vvv output."""
    devices, acs, buses = {}, {}, {}
    entry = r"^(\w{4}:)?(\w\w:\w\w\.\d) (.*)((?:\n[ \t].*)*)"
    for domain, slot, title, body in re.findall(entry, path.read_text(), re.M):
        address = f"{domain or '0000:'}{slot}"
        devices[address] = _parse_device(title, body)
        if span := re.search(r"secondary=(\w\w), subordinate=(\w\w)", body):
            buses[address] = [address[:5] + bus for bus in span.groups()]
        if control := re.search(r"ACSCtl:(.*)", body):
            acs[address] = sum(1 << n for n, bit in enumerate(_ACS_BITS) if f"{bit}+" in control[1])
    for address, device in devices.items():
        device["above"] = sorted(
            bridge for bridge, (first, last) in buses.items() if first <= address[:7] <= last
        )
    return devices, acs


def from_sysfs_dump(path):
    devices = {}
    for address, name, text in re.findall(r"devices/(\S+)/(\w+): (?!cat)(.*)", path.read_text()):
        devices.setdefault(address, {"above": []})[name] = text
    return devices
