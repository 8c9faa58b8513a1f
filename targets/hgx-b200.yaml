description: HGX B200 with 8 x 400 Gb/s InfiniBand

access:
  via: ssh
  sudo: true

expect:
  gpus: {model: B200, count: 8}
  driver: ">=570"
  # The numbering of a DGX B200. It differs by vendor; `pytest-fabric init` detects it.
  rdma: {devices: "mlx5_[4,7-10,13-15]", link: infiniband, rate: 400}
  mig: disabled
