description: deepops-slurm without RDMA, where NCCL uses TCP on one 100 Gb/s interface
extends: deepops-slurm

# For another interface, change its name in all three places. The thresholds follow its rate.
expect:
  rdma: null
  ethernet: {eth0: {rate: 100}}

nccl:
  network: Socket
  env:
    NCCL_NET: Socket
    NCCL_IB_DISABLE: 1
    NCCL_SOCKET_IFNAME: "=eth0"
  mpirun:
    mca: {pml: ob1, btl: "tcp,self", btl_tcp_if_include: eth0, coll: "^hcoll,ucc", osc: "^ucx"}
