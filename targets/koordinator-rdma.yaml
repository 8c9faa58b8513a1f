description: Pods with one GPU and one RDMA virtual function, allocated together by Koordinator

access: {via: kubernetes}

kubernetes:
  # Koordinator labels the nodes on which it finds GPUs.
  selector: node.koordinator.sh/gpu-model
  namespace: kubeflow
  node_gpus: 4
  koordinator: {scheduler: koord-scheduler}
  # The manual adds sshd and nccl-tests to this image. Without them the built-in engine runs.
  image: nvcr.io/nvidia/pytorch:24.04-py3
  # One definition for each node and adapter. Give other names in `groups`.
  attachments:
    "sriov-attach-{node}": 1
  launcher: pods
  ssh_port: 20024

# Per pod. The node's other GPUs are counted, and checked only against Koordinator's Device object.
expect:
  gpus: {count: 1}
  rdma: {devices: vf0, link: roce, rate: 25}

nccl:
  # NCCL_IB_HCA is set in each pod to the exact name of its virtual function, such as =mlx5_2.
  env:
    NCCL_IB_DISABLE: 0
    NCCL_DEBUG: INFO
    NCCL_SOCKET_IFNAME: eth0
    UCX_NET_DEVICES: eth0
    NCCL_NET_GDR_READ: 1
  mpirun:
    hosts: list
    # Only eth0 reaches every other pod.
    mca: {pml: ob1, btl: "tcp,self", btl_tcp_if_include: eth0}
  sizes: {min: 2M, max: 2G, factor: 2}
  iterations: 100
  warmup: 5
  # The manual's two pods reached 2.84 GB/s at 2 GiB. The thresholds are derived.
  tests:
    - {collective: all_reduce}

skip:
  pcie.acs: an unprivileged pod cannot read PCI configuration space
  pcie.uniform: which adapter a pod gets differs by node
  gpu.xid: an unprivileged pod cannot read the kernel log
  nvlink.sxid: an unprivileged pod cannot read the kernel log
  "*.kernel_log": an unprivileged pod cannot read the kernel log
  host.stuck_tasks: a pod cannot see the node's processes
