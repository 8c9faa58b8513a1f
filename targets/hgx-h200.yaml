description: HGX H200 with 8 x 400 Gb/s InfiniBand

access:
  via: ssh
  sudo: true

expect:
  gpus: {model: H200, count: 8}
  driver: ">=535"
  # The numbering of a DGX H200. It differs by vendor; `pytest-fabric init` detects it.
  rdma: {devices: "mlx5_[0,3-6,9-11]", link: infiniband, rate: 400}
  mig: disabled
