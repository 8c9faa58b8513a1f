description: This machine's health, with no expectations and no load

nodes: localhost
access: {via: local}
acceptance: {level: quick}

skip:
  pcie.acs: only root can read PCI configuration space
  gpu.xid: only root can read the kernel log
  nvlink.sxid: only root can read the kernel log
  "*.kernel_log": only root can read the kernel log
