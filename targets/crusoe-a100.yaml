description: Crusoe VMs with 8 A100 SXM 80 GB and 1,600 Gb/s of InfiniBand, over SSH

access:
  via: ssh
  sudo: true

expect:
  gpus: {model: A100-SXM4-80GB, count: 8}
  driver: ">=535.104"
  # mlx5_0 is the VM's front-end adapter.
  rdma: {devices: "mlx5_[1-8]", link: infiniband, rate: 200}
  mig: disabled
  hpcx: {path: /opt/hpcx}
  topology: {file: /etc/crusoe/nccl_topo/a100-80gb-sxm-ib-cloud-hypervisor.xml}

nccl:
  programs: /opt/nccl-tests/build
  env:
    CUDA_DEVICE_ORDER: PCI_BUS_ID
    NCCL_SOCKET_NTHREADS: 4
    NCCL_NSOCKS_PERTHREAD: 8
    NCCL_IB_MERGE_VFS: 0
    NCCL_IB_HCA: "^mlx5_0:1"
  mpirun:
    bind: none
    mca: {btl: "tcp,self", coll_hcoll_enable: 0}
  sizes: {min: 8, max: 2G, factor: 2}
  iterations: 100
  # Crusoe states no bandwidth, so the thresholds are derived from the hardware.
  tests:
    - {collective: all_reduce}
