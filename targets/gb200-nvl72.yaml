description: GB200 compute trays of one NVL72 rack, each with 4 x 400 Gb/s InfiniBand

access:
  via: ssh
  sudo: true

expect:
  gpus: {model: GB200, count: 4}
  driver: ">=570"
  # The numbering differs by vendor; `pytest-fabric init` detects it.
  rdma: {devices: "mlx5_[0-1,4-5]", link: infiniband, rate: 400}
  mig: disabled
