#!/usr/bin/python3
"""A fake ib_write_bw whose client and server connect over TCP and report a configured bandwidth.

A file in the same directory, named after a device, contains "SEND RECEIVE" in Gb/s, or "hang".
"""

import argparse
import json
import os
import socket
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent

parser = argparse.ArgumentParser()
for option in ("-d", "-i", "-p", "-s", "-q", "-D", "-x", "--tclass", "--use_cuda_bus_id"):
    parser.add_argument(option)
for option in ("-F", "--report_gbits", "--use_cuda_dmabuf"):
    parser.add_argument(option, action="store_true")
parser.add_argument("server", nargs="?")
options = parser.parse_args()
with (HERE / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)

setting = HERE / options.d
speeds = setting.read_text().split() if setting.exists() else ["195", "195"]
if options.server:
    try:
        peer = socket.create_connection((options.server, int(options.p)))
    except OSError:
        sys.exit(f"Couldn't connect to {options.server}:{options.p}")
else:
    time.sleep(0.1)  # Make the client's first connection attempt fail.
    peer = socket.create_server(("", int(options.p))).accept()[0]
if speeds == ["hang"]:
    os.fork()
    time.sleep(3600)
local_speed = speeds[0 if options.server else 1]
peer.sendall(f"{local_speed}\n".encode())
gbps = min(float(local_speed), float(peer.makefile().readline()))
bandwidth, unit = (gbps, "Gb/sec") if options.report_gbits else (gbps * 119.2, "MiB/sec")
print(f" RDMA_Write BW Test\n Dual-port : OFF\t\tDevice : {options.d}")
print(f" #bytes  #iterations  BW peak[{unit}]  BW average[{unit}]  MsgRate[Mpps]")
print(f" {options.s}  9000  0.00  {bandwidth:.2f}\t\t{gbps * 125 / int(options.s):.6f}")
