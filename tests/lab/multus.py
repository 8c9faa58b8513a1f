#!/usr/bin/python3 -IS
"""A fake Multus CNI plugin that adds one unconfigured interface per pod attachment."""

import json
import os
import subprocess
import sys

request = json.load(sys.stdin)
if os.environ["CNI_COMMAND"] == "ADD":
    annotations = request.get("runtimeConfig", {}).get("io.kubernetes.cri.pod-annotations") or {}
    networks = annotations.get("k8s.v1.cni.cncf.io/networks")
    count = len(networks.split(",")) if networks else 0
    if os.path.exists("/run/hardware/one-interface-less"):
        count -= 1
    links = "".join(f"link add net{number + 1} type bridge\n" for number in range(count))
    enter = ["nsenter", f"--net={os.environ['CNI_NETNS']}"]
    subprocess.run([*enter, "ip", "-batch", "-"], input=links.encode(), check=True)
    json.dump(request["prevResult"], sys.stdout)
