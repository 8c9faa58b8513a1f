#!/usr/bin/python3
"""A fake of dstack's shim and runner, which need systemd and Docker. It runs on a lab node.

A real dstack server installs and controls it. A job's "container" is a set of namespaces with a
real sshd, and has the instance's /opt/hpcx and /etc/crusoe/nccl_topo only as volumes.
"""

import base64
import contextlib
import json
import os
import pty
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SHIM_PORT, RUNNER_PORT, SSH_PORT = 10998, 10999, 10022
HOME = Path.home()
ROOT = HOME.parents[1] / "root"  # The node's fake root file system.
IMAGE_ENVIRONMENT = {k: v for k, v in os.environ.items() if k in ("LD_LIBRARY_PATH", "LD_PRELOAD")}
UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


class FakeContainer:
    def __init__(self, spec):
        self.spec, self.states, self.logs = spec, [], []
        self.directory = Path(tempfile.mkdtemp(dir="/run"))
        (self.directory / "home/.ssh").mkdir(parents=True)
        for keys, key in ((HOME, "host_ssh_keys"), (self.directory / "home", "container_ssh_keys")):
            with (keys / ".ssh/authorized_keys").open("a") as file:
                file.write("\n".join(["", *spec[key], ""]))
        self.init = subprocess.Popen(
            [*UNSHARE, "bash", "-ec", "\n".join(self._render_boot_commands())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.init.stdout.readline() == b"ready\n"

    def _render_boot_commands(self):
        for path in ("proc/driver", "proc/sys/kernel/random/boot_id"):
            yield f"mount --bind {ROOT}/{path} /{path}"
        volumes = [mount["path"] for mount in self.spec["instance_mounts"]]
        for path in {"/opt/hpcx", "/etc/crusoe/nccl_topo"}.difference(volumes):
            yield f"mount -t tmpfs image {path}"
        if not self.spec["privileged"]:
            with socket.socket(socket.AF_UNIX) as unreadable:
                unreadable.bind(str(self.directory / "kmsg"))
            yield f"mount --bind {self.directory}/kmsg /dev/kmsg"
        yield f"mount --bind {self.directory}/home {HOME}"
        yield f"ssh-keygen -q -t ed25519 -N '' -f {self.directory}/key"
        variables = " ".join(f"{name}={value}" for name, value in IMAGE_ENVIRONMENT.items())
        options = f"-o PidFile=none -o StrictModes=no -o 'SetEnv {variables}'"
        yield f"/usr/sbin/sshd -f /dev/null -p {SSH_PORT} -h {self.directory}/key {options}"
        yield "echo ready; while read -r _; do :; done"

    def get_info(self):
        status = "running" if self.init.poll() is None else "terminated"
        termination = {"termination_reason": "", "termination_message": ""}
        return {"id": self.spec["id"], "status": status, **termination}

    def terminate(self):
        self.init.stdin.close()
        self.init.wait()

    def submit(self, spec):
        self.job, cluster = spec["job_spec"], spec["cluster_info"]
        addresses, gpus, ssh = (
            cluster["job_ips"],
            cluster["gpus_per_job"],
            self.directory / "home/.ssh",
        )
        if key := self.job["ssh_key"]:
            (ssh / "dstack_job").touch(0o600)
            (ssh / "dstack_job").write_text(key["private"])
            with (ssh / "authorized_keys").open("a") as file:
                file.write(f"{key['public']}\n")
            (ssh / "config").write_text(
                f"Host {' '.join(addresses)}\nPort {SSH_PORT}\nIdentityFile ~/.ssh/dstack_job\n"
                "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
            )
        (self.directory / "hostfile").write_text("".join(f"{a} slots={gpus}\n" for a in addresses))
        variables = {
            "RUN_NAME": spec["run_spec"]["run_name"],
            "NODE_RANK": self.job["job_num"],
            "NODES_NUM": len(addresses),
            "NODES_IPS": "\n".join(addresses),
            "MASTER_NODE_IP": cluster["master_job_ip"],
            "GPUS_PER_NODE": gpus,
            "GPUS_NUM": gpus * len(addresses),
            "MPI_HOSTFILE": self.directory / "hostfile",
        }
        self.variables = {f"DSTACK_{name}": str(value) for name, value in variables.items()}

    def run(self):
        master_fd, slave_fd = pty.openpty()
        pids = f"--pid=/proc/{self.init.pid}/ns/pid_for_children"
        enter = ["nsenter", f"--target={self.init.pid}", "--mount", pids, "setsid", "--ctty"]
        process = subprocess.Popen(
            [*enter, *self.job["commands"]],
            env={
                "PATH": os.environ["PATH"],
                "HOME": str(HOME),
                **IMAGE_ENVIRONMENT,
                **self.variables,
            },
            stdin=slave_fd,
            stdout=slave_fd,
            stderr=slave_fd,
        )
        os.close(slave_fd)
        self.states.append({"timestamp": get_time_ms(), "state": "running"})
        with contextlib.suppress(OSError):  # Like the real runner, read until the tty is closed.
            while output := os.read(master_fd, 1 << 16):
                self.logs.append(
                    {"timestamp": get_time_ms(), "message": base64.b64encode(output).decode()}
                )
        status = process.wait()
        failed = {"state": "failed", "termination_reason": "container_exited_with_error"}
        done = {"state": "done", "termination_reason": "done_by_runner"}
        self.states.append(
            {"timestamp": get_time_ms(), "exit_status": status, **(failed if status else done)}
        )

    def pull(self, since):
        until = get_time_ms() - 1
        states, logs = (
            [event for event in list(events) if since < event["timestamp"] <= until]
            for events in (self.states, self.logs)
        )
        return {"job_states": states, "job_logs": logs, "runner_logs": [], "last_updated": until}


def get_time_ms():
    return time.time_ns() // 10**6


class ShimHandler(BaseHTTPRequestHandler):
    container = None

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = self._handle_request(self.path.replace("?timestamp=", "/").split("/")[2:], body)
        text = json.dumps(response).encode()
        self.send_response(404 if response is None else 200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def _handle_request(self, path, body):
        match path:
            case ["healthcheck"] if self.server.server_port == SHIM_PORT:
                return {"service": "dstack-shim", "version": "0.18.34"}  # The smallest API.
            case ["healthcheck"]:
                return {"service": "dstack-runner", "version": "0.22.5"}
            case ["tasks"] if body:
                ShimHandler.container = FakeContainer(json.loads(body))
            case ["tasks"]:
                return {"tasks": []}
            case ["tasks", _]:
                return self.container.get_info()
            case ["tasks", task, "terminate"] if self.container.spec["id"] == task:
                self.container.terminate()
            case ["submit"]:
                self.container.submit(json.loads(body))
            case ["run"]:
                threading.Thread(target=self.container.run).start()
            case ["pull", since]:
                return self.container.pull(int(since))
            case ["metrics"]:
                return None
        return {}


if __name__ == "__main__":
    address = socket.gethostbyname(socket.gethostname())
    gpus = {"gpu_name": "NVIDIA A100-SXM4-80GB", "gpu_count": 8, "gpu_memory": 81920}
    host = {"cpus": 96, "memory": 960 << 30, "disk_size": 1 << 40, "addresses": [f"{address}/16"]}
    shim, runner = (
        ThreadingHTTPServer(("127.0.0.1", p), ShimHandler) for p in (SHIM_PORT, RUNNER_PORT)
    )
    Path("/root/.dstack/host_info.json").write_text(json.dumps(gpus | host))
    threading.Thread(target=runner.serve_forever).start()
    shim.serve_forever()
