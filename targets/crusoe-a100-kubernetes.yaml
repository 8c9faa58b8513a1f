description: Crusoe Managed Kubernetes with 8 A100 SXM 80 GB and InfiniBand, through a dstack task

extends: crusoe-a100-dstack

dstack:
  fleet_to_apply:
    backends: kubernetes
    resources: {gpu: 8}
  resources: {gpu: "A100:8"}
  # An unprivileged pod cannot use InfiniBand.
  privileged: true
  volumes: null
  downloads:
    # The guide's copy. The files of a Crusoe VM of the same type may be newer.
    /etc/crusoe/nccl_topo: https://gist.github.com/un-def/48df8eea222fa9547ad4441986eb15af/archive/df51d56285c5396a0e82bb42f4f970e7bb0a9b65.tar.gz
    /opt/hpcx: https://content.mellanox.com/hpc/hpc-x/v2.21.3/hpcx-v2.21.3-gcc-doca_ofed-ubuntu22.04-cuda12-x86_64.tbz

nccl:
  env:
    NCCL_IB_AR_THRESHOLD: 0
    NCCL_IB_PCI_RELAXED_ORDERING: 1
    NCCL_IB_SPLIT_DATA_ON_QPS: 0
    NCCL_IB_QPS_PER_CONNECTION: 2
    NCCL_IB_HCA: mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1,mlx5_5:1,mlx5_6:1,mlx5_7:1,mlx5_8:1
    UCX_NET_DEVICES: mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1,mlx5_5:1,mlx5_6:1,mlx5_7:1,mlx5_8:1

skip:
  gpu.xid: null
  nvlink.sxid: null
  "*.kernel_log": null
