"""Adds interfaces to a lab's nodes that have an address but do not connect the nodes."""


def add_isolated_interfaces(lab):
    """Give each node a BMC link, with the same address on all, and a rail that drops packets."""
    for number, node in enumerate(lab.nodes, 1):
        lab.run_shell(
            node,
            f"""set -e
            for name in usb0 rail0; do
              ip link add $name type veth peer name ${{name}}peer
              ip link set $name addrgenmode none arp off up
              ip link set ${{name}}peer addrgenmode none up
            done
            ip address add 169.254.3.1/24 dev usb0
            ip address add 10.10.0.{number}/24 dev rail0""",
        )
