#!/bin/bash
# Process 1 of a lab host, in new namespaces. EOF on its stdin terminates the whole host.
# Arguments: the host's directory, its address, and on a node the head's network namespace.
set -eu
directory=$1 address=$2 head=${3:-}
name=${directory##*/}

if [ -n "$head" ]; then
  link="eth0 type veth peer name $name netns $head"
else
  link="eth0 type bridge"
fi
ip -batch - <<END
link set lo up
link add $link
link set eth0 addrgenmode none
address add $address/16 dev eth0
link set eth0 up
END
mount --no-mtab -t proc proc /proc # Not in the table: --all would take it for mounted.
mount --no-mtab --all --fstab "$directory/fstab"
echo "$name" >/proc/sys/kernel/hostname
echo ready
while read -r _; do :; done # Meanwhile bash reaps the host's orphans.
