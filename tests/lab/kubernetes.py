"""Real Kubernetes on the hosts of a lab: the control plane on the head, a kubelet on each node.

Debian packages: containerd containernetworking-plugins etcd-server openssl runc.
LAB_KUBERNETES names a prefix with conda-forge's kubernetes-server, -node, -client and coredns.
"""

import json
import os
import shutil
import signal
import socketserver
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import urllib3

from tests.lab import hosts, kubernetes_files
from tests.lab.common import SYSTEM_PATH, describe_missing_programs, wait_until
from tests.lab.hosts import HEAD, HERE

_SERVERS = ("kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubelet", "coredns")


def get_bin_directory():
    return Path(os.environ.get("LAB_KUBERNETES", "/nowhere")).resolve() / "bin"


def get_skip_reason():
    """Return the reason why Kubernetes cannot run here, or None."""
    if not all((get_bin_directory() / name).exists() for name in (*_SERVERS, "kubectl")):
        return "needs Kubernetes and CoreDNS, in the prefix that LAB_KUBERNETES names"
    return hosts.get_skip_reason() or describe_missing_programs(
        "containerd", "etcd", "openssl", "runc"
    )


def _find_current_cgroup():
    command = ["findmnt", "--noheadings", "--first-only", "--types=cgroup2", "--output=TARGET"]
    mounted = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return mounted + Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()


class KubernetesLab(hosts.Lab):
    """A context manager. `definitions` are CRDs. The API server is at `server`, on loopback."""

    def __init__(self, nodes, definitions):
        super().__init__(nodes)
        self._definitions = definitions
        self._daemons = []
        self._cgroup = self._relay = None

    def __exit__(self, *_):
        if self._relay:
            self._relay.shutdown()
            self._relay.server_close()
        for daemon in self._daemons:  # nsenter stays stopped after its child was stopped.
            daemon.send_signal(signal.SIGCONT)
        super().__exit__()
        for daemon in self._daemons:
            daemon.wait(60)
        if self._cgroup:
            for directory, _, _ in os.walk(self._cgroup, topdown=False):
                os.rmdir(directory)

    def call(self, method, path, body=None):
        """Send an API request as the cluster administrator and return the parsed response."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self._pool.request(
            method, self.server + path, json=body, headers={"Content-Type": kind}
        )
        assert response.status < 300, f"{method} {path}: {response.data.decode()}"
        return response.json()

    def list_objects(self, path):
        return self.call("GET", path)["items"]

    def write_kubeconfig(self, path, user=None, namespace="default"):
        return kubernetes_files.write_kubeconfig(
            path, self.server, self.certificate, user or self._administrator, namespace
        )

    def _start(self):
        super()._start()
        self._cluster = self._directory / "cluster"
        (self._cluster / "bin").mkdir(parents=True)
        for name in _SERVERS:  # Each host replaces /tmp and /opt, which may hide the originals.
            shutil.copy(get_bin_directory() / name, self._cluster / "bin")
        kubernetes_files.write_shared(self._cluster, self.addresses[HEAD])
        self._make_credentials()
        self._start_relay()
        self._start_control_plane()
        self._cgroup = tempfile.mkdtemp(prefix="lab-", dir=_find_current_cgroup())
        for node in self.nodes:
            self._start_kubelet(node)
        wait_until(self._is_ready, "the nodes to be Ready", 300)

    def _make_credentials(self):
        """Create one self-signed certificate for the CA, the API server and the administrator."""
        self.certificate, self._key = self._cluster / "cert.pem", self._cluster / "key.pem"
        head = self.addresses[HEAD]
        self.run_shell(
            HEAD,
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /O=system:masters/CN=lab -addext "
            f"subjectAltName=IP:{head},IP:127.0.0.1 -keyout {self._key} -out {self.certificate}",
        )
        self._administrator = {
            "client-certificate": str(self.certificate),
            "client-key": str(self._key),
        }
        kubernetes_files.write_kubeconfig(
            self._cluster / "kubeconfig",
            f"https://{head}:6443",
            self.certificate,
            self._administrator,
        )
        self._pool = urllib3.PoolManager(
            ca_certs=self.certificate, cert_file=self.certificate, key_file=self._key, maxsize=4
        )

    def _start_relay(self):
        """Relay a loopback port to the API server, since the lab's network is not routed."""
        relay = [*self._build_nsenter_command(HEAD), "busybox", "nc", self.addresses[HEAD], "6443"]

        def serve(connection, *_):
            streams = {"stdin": connection, "stdout": connection, "stderr": subprocess.DEVNULL}
            subprocess.run(relay, env={"PATH": SYSTEM_PATH}, **streams)

        self._relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve)
        self._relay.daemon_threads = True
        self.server = f"https://127.0.0.1:{self._relay.server_address[1]}"
        threading.Thread(target=self._relay.serve_forever, daemon=True).start()

    def _start_daemon(self, host, name, *command, prefix=()):
        with (self._directory / host / f"{name}.log").open("w") as log:
            self._daemons.append(
                subprocess.Popen(
                    [*prefix, *self._build_nsenter_command(host), *map(str, command)],
                    env={"PATH": SYSTEM_PATH},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )

    def _start_server(self, name, *arguments):
        self._start_daemon(HEAD, name, self._cluster / "bin" / name, *arguments)

    def _start_control_plane(self):
        certificate, key = self.certificate, self._key
        self._start_daemon(HEAD, "etcd", "etcd", "--data-dir=/dev/shm/etcd")
        self._start_server(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--service-cluster-ip-range=10.79.0.0/24"),
            f"--advertise-address={self.addresses[HEAD]}",
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--kubelet-client-certificate={certificate}", f"--kubelet-client-key={key}"),
            *(f"--client-ca-file={certificate}", f"--service-account-key-file={certificate}"),
            *("--service-account-issuer=lab", f"--service-account-signing-key-file={key}"),
            *("--authorization-mode=RBAC", "--allow-privileged"),
        )
        wait_until(lambda: self._try_get("/api/v1/namespaces/default"), "the API server", 300)
        # Create the CRDs before the garbage collector starts, since it discovers new kinds slowly.
        for definition in self._definitions:
            self.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        for spec in (definition["spec"] for definition in self._definitions):
            path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
            wait_until(lambda path=path: self._try_get(path), path)
        common = (
            f"--kubeconfig={self._cluster}/kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self._start_server("kube-scheduler", *common)
        self._start_server(
            "kube-controller-manager",
            *common,
            *(f"--root-ca-file={certificate}", f"--service-account-private-key-file={key}"),
            "--flex-volume-plugin-dir=/run/flex",
        )
        self._start_server("coredns", "-conf", self._cluster / "Corefile")  # No upstream resolver.

    def _start_kubelet(self, node):
        subnet = f"10.78.{self.nodes.index(node) + 1}.0/24"
        kubernetes_files.write_node(self._directory / node, self._cluster, subnet)
        for other in (HEAD, *self.nodes):
            if other != node:
                self.run_shell(other, f"ip route add {subnet} via {self.addresses[node]}")
        cgroup = Path(self._cgroup) / node
        cgroup.mkdir()
        script = shutil.copy(HERE / "kubelet.sh", self._directory / node)
        self._start_daemon(
            node,
            "kubelet",
            *("unshare", "--cgroup", "--mount", "bash", script),
            *(self._cluster, self._directory / node, self.addresses[node]),
            prefix=("sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', cgroup),
        )

    def _try_get(self, path):
        with suppress(AssertionError, urllib3.exceptions.HTTPError, json.JSONDecodeError):
            return self.call("GET", path)
        return None

    def _is_ready(self):
        nodes = self.list_objects("/api/v1/nodes")
        ready = [
            node
            for node in nodes
            for condition in node["status"].get("conditions", ())
            if (condition["type"], condition["status"]) == ("Ready", "True")
            and "taints" not in node["spec"]
        ]
        account = self._try_get("/api/v1/namespaces/default/serviceaccounts/default")
        return len(ready) == len(self.nodes) and account
