description: The health of a Slurm partition's nodes, with no expectations and no load

# Run pytest on the login node, or name that node in slurm.login.
access: {via: slurm}
acceptance: {level: quick}

skip:
  pcie.acs: only root can read PCI configuration space
  gpu.xid: only root can read the kernel log
  nvlink.sxid: only root can read the kernel log
  "*.kernel_log": only root can read the kernel log
