description: Oracle's OKE with 8 A100 SXM 40 GB and 16 RoCE virtual functions, through an MPIJob

access: {via: kubernetes}

kubernetes:
  # The shape, unlike a GPU label, stays on a node whose GPUs are broken.
  selector: node.kubernetes.io/instance-type=BM.GPU4.8
  operators: {gpu: gpu-operator, network: network-operator, mpi: mpi-operator}
  # The guide's image. Pods also need Python 3.6 or later.
  image: oguzpastirmaci/nccl-tests:cuda-11.7.1
  resources: {cpu: 100, memory: 750Gi}
  virtual_function_resource: nvidia.com/sriov_rdma_vf
  attachments: {sriov-net: 16}
  launcher: mpijob
  rack_label: oci.oraclecloud.com/rdma.local_block_id

expect:
  gpus: {model: A100-SXM4-40GB, count: 8}
  # The virtual functions that are allocated to a pod, in the order of their PCI addresses.
  rdma: {devices: "vf[0-15]", link: roce, rate: 100}
  mig: disabled

nccl:
  programs: /opt/nccl_tests/build
  env:
    HCOLL_ENABLE_MCAST_ALL: 0
    NCCL_IB_HCA: mlx5
    NCCL_IB_GID_INDEX: 3
    NCCL_IB_QPS_PER_CONNECTION: 4
    NCCL_IB_TC: 41
    NCCL_IB_SL: 0
  mpirun:
    bind: numa
    mca: {pml: ob1, btl: "tcp,self", btl_tcp_if_include: eth0, coll: "^hcoll"}
  sizes: {min: 1G, max: 10G, step: 9G}
  # Oracle's two nodes reached 170.99 GB/s at 1 GiB and 180.06 at 10 GiB. The thresholds are derived.
  tests:
    - {collective: all_reduce}

# With `kubernetes.privileged: true`, and `hostPID` in the pod template, set these to null.
skip:
  pcie.acs: an unprivileged pod cannot read PCI configuration space
  gpu.xid: an unprivileged pod cannot read the kernel log
  nvlink.sxid: an unprivileged pod cannot read the kernel log
  "*.kernel_log": an unprivileged pod cannot read the kernel log
  host.stuck_tasks: a pod cannot see the node's processes
  driver.fabric_manager: a pod cannot see the node's processes; without this one NCCL would not start
