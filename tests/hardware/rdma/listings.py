"""Converts the output of RDMA tools to the equivalent sysfs files, by port."""

import ipaddress
import re

_STATES = {"DOWN": "1: DOWN", "INITIALIZING": "2: INIT", "ACTIVE": "4: ACTIVE"}
_PHYSICAL_STATES = {"Polling": 2, "Disabled": 3, "LinkUp": 5}


def _create_port(**files):
    return {"pci": None, "netdevs": [], "pkeys": {}, "gids": {}, **files}


def _split_blocks(pattern, text):
    """Return the text before the first heading, and a (heading, block) pair for each heading."""
    head, *parts = re.split(pattern, text, flags=re.M)
    return head, zip(parts[::2], parts[1::2], strict=True)


def _parse_fields(block):
    return dict(re.findall(r"^\s*(\w[\w ]*):[ \t]+(.*\S)", block, re.M))


def _create_gid(address, version, netdev=None):
    kind = "RoCE v2" if version == "2" else "IB/RoCE v1"
    digits = f"{int(ipaddress.IPv6Address(address)):032x}"
    return {"gid": ":".join(re.findall("....", digits)), "type": kind, "netdev": netdev}


def from_sysfs(text):
    ports = {}
    for device, number, name, value in re.findall(r"band/(\w+)/ports/(\d+)/(\S+): (.*)", text):
        ports.setdefault(f"{device}:{number}", _create_port())[name] = value
    for name, port in ports.items():
        port.update(re.findall(rf"band/{name.partition(':')[0]}/(fw_ver|node_guid): (.*)", text))
    return ports


def from_ibstat(text):
    ports = {}
    for device, adapter in _split_blocks(r"^CA '(\w+)'", text)[1]:
        head, blocks = _split_blocks(r"^\s+Port (\d+):", adapter)
        for number, block in blocks:
            fields = _parse_fields(head + block)
            physical = fields["Physical state"]
            ports[f"{device}:{number}"] = _create_port(
                fw_ver=fields["Firmware version"],
                node_guid=":".join(re.findall("....", fields["Node GUID"][2:])),
                state=_STATES[fields["State"].upper()],
                phys_state=f"{_PHYSICAL_STATES[physical]}: {physical}",
                rate=f"{fields['Rate']} Gb/sec (4X)",
                link_layer=fields["Link layer"],
            )
    return ports


def from_ibstatus(text):
    _, blocks = _split_blocks(r"^\s*Infiniband device '(\w+' port \d+)", text)
    return {
        heading.replace("' port ", ":"): _create_port(
            **{name.replace(" ", "_"): value for name, value in _parse_fields(block).items()}
        )
        for heading, block in blocks
    }


def from_ibv_devinfo(text):
    ports = {}
    for device, adapter in _split_blocks(r"^hca_id:\s+(\w+)", text)[1]:
        head, blocks = _split_blocks(r"^\s+port:\s+(\d+)", adapter)
        for number, block in blocks:
            fields = _parse_fields(head + block)
            state = _STATES[re.match(r"PORT_(\w+)", fields["state"])[1]]
            gids = re.findall(r"GID\[ *(\d+)\]:\s+(\S+), RoCE v(\d)", block)
            ports[f"{device}:{number}"] = _create_port(
                **{name: fields[name] for name in ("fw_ver", "node_guid", "link_layer")},
                state=state,
                phys_state="5: LinkUp" if "ACTIVE" in state else "2: Polling",
                gids={index: _create_gid(address, version) for index, address, version in gids},
            )
    return ports


def from_show_gids(text):
    ports = {}
    for device, number, index, *gid in re.findall(
        r"^(\w+)\t(\d)\t(\d+)\t(\S+).*v(\d)\t(\S+)", text, re.M
    ):
        port = _create_port(state="4: ACTIVE", link_layer="Ethernet")
        ports.setdefault(f"{device}:{number}", port)["gids"][index] = _create_gid(*gid)
    return ports


def from_ibdev2netdev(text):
    pattern = r"^(?:\S+:\S+ )?(\w+) .*port (\d) .*==> (\w+) \((\w+)\)"
    return {
        f"{device}:{number}": _create_port(
            netdevs=[netdev],
            state=_STATES["ACTIVE" if state == "Up" else "DOWN"],
            phys_state="5: LinkUp" if state == "Up" else "3: Disabled",
            link_layer="Ethernet",
        )
        for device, number, netdev, state in re.findall(pattern, text, re.M)
    }
