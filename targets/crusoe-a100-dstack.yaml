description: Crusoe VMs with 8 A100 SXM 80 GB and InfiniBand, through a dstack task

extends: crusoe-a100

access: {via: dstack, sudo: false}

dstack:
  # The guide's fleet. With `apply_fleet: true` the run provisions its own instead, which costs money.
  fleet: crusoe-fleet
  fleet_to_apply: {backends: crusoe}
  nodes: 2
  resources: {gpu: "A100:80GB:8"}
  shm_size: 16G
  volumes:
    - /opt/hpcx:/opt/hpcx
    - /etc/crusoe/nccl_topo:/etc/crusoe/nccl_topo

skip:
  host.stuck_tasks: a container cannot see the node's processes
  driver.fabric_manager: a container cannot see the node's processes; without this one NCCL would not start
  # With `dstack.privileged: true`, set these to null.
  gpu.xid: an unprivileged container cannot read the kernel log
  nvlink.sxid: an unprivileged container cannot read the kernel log
  "*.kernel_log": an unprivileged container cannot read the kernel log
