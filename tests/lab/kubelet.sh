#!/bin/bash
# Runs containerd and a kubelet on a lab's node, in cgroup and mount namespaces of their own.
# Arguments: the cluster's directory, the node's directory and its address.
set -eu
cluster=$1 directory=$2 address=$3

mount -t sysfs sysfs /sys # The fake one is for pods, which find it in /run/hardware.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind -m "$directory/root" /run/hardware
for each in lib log; do
  mkdir -p "$directory/var/$each"
  mount --bind "$directory/var/$each" "/var/$each"
done
# The kubelet would set these for the whole machine. Plain files with its values mask them.
for setting in vm/{overcommit_memory=1,panic_on_oom=0} kernel/{panic=10,panic_on_oops=1} \
  kernel/keys/{root_maxkeys=1000000,root_maxbytes=25000000}; do
  echo "${setting#*=}" >"/run/${setting##*/}"
  mount --bind "/run/${setting##*/}" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
containerd --config "$directory/containerd.toml" &>"$directory/containerd.log" &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.05; done
ctr --namespace k8s.io images import "$cluster/image.tar"
exec "$cluster/bin/kubelet" --config "$cluster/kubelet.yaml" --kubeconfig "$cluster/kubeconfig" \
  --node-ip "$address"
