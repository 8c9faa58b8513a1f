"""The image and the configuration files of the lab's Kubernetes."""

import hashlib
import io
import json
import platform
import shutil
import tarfile
from pathlib import Path

from tests.lab.common import SYSTEM_PATH, find_program, write

IMAGE = "localhost/lab:1"
_PLUGINS = Path("/usr/lib/cni")
# The image is nearly empty. A pod mounts the machine's programs, and its node's fake hardware.
MOUNTS = {
    **{path: path for path in ("/usr", "/etc/alternatives", "/etc/openmpi", "/run/sys")},
    "/sys": "/run/hardware/sys",
    "/opt": "/run/hardware/opt",
    "/dev/infiniband": "/run/hardware/dev/infiniband",
    "/nvml": "/run/hardware/lib",
}


def _build_tar(files, links=(), directories=()):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in (*directories, *links, *files):
            entry, data = tarfile.TarInfo(name), files.get(name, b"")
            entry.mode, entry.size = 0o1777 if name == "tmp" else 0o755, len(data)
            if name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            elif name in directories:
                entry.type = tarfile.DIRTYPE
            tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


def write_image(path):
    files = {
        "busybox": Path(find_program("busybox")).read_bytes(),
        "etc/passwd": b"root:*:0:0::/root:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n",
        "etc/os-release": b'PRETTY_NAME="The image"\n',
    }
    layer = _build_tar(files, ("bin", "sbin", "lib", "lib64"), ("etc", "root", "run", "tmp"))
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {
            "Env": [f"PATH={SYSTEM_PATH}", "LD_LIBRARY_PATH=/nvml"],
            "Cmd": ["/busybox", "sleep", "86400"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    encoded = {name: json.dumps(document).encode() for name, document in documents.items()}
    path.write_bytes(_build_tar({**encoded, "layer.tar": layer}))


def write_kubeconfig(path, server, authority, user, namespace="default"):
    cluster = {"server": server, "certificate-authority": str(authority)}
    context = {"cluster": "lab", "user": "lab", "namespace": namespace}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": context}],
    }
    return write(path, json.dumps(config), 0o600)


def write_shared(directory, head):
    """Write the configuration files and the image that all nodes share."""
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{directory}/cert.pem"}},
        "protectKernelDefaults": True,
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%"},
        "nodeStatusUpdateFrequency": "2s",
        "volumePluginDir": "/run/flex",
        "resolvConf": "",
        "clusterDomain": "cluster.local",
        "clusterDNS": [head],
    }
    write(directory / "kubelet.yaml", json.dumps(kubelet))
    kubernetes = f"kubernetes {{\nkubeconfig {directory}/kubeconfig lab\n}}"
    write(directory / "Corefile", f"cluster.local {{\nbind {head}\n{kubernetes}\n}}\n")
    (directory / "cni").mkdir()
    for plugin in ("bridge", "host-local", "loopback"):
        (directory / "cni" / plugin).symlink_to(_PLUGINS / plugin)
    shutil.copy(Path(__file__).with_name("multus.py"), directory / "cni/multus")
    write_image(directory / "image.tar")


def write_node(directory, shared, subnet):
    routes = [{"dst": "10.77.0.0/16"}, {"dst": "10.78.0.0/16"}]
    addresses = {"type": "host-local", "subnet": subnet, "routes": routes}
    plugins = [
        {"type": "bridge", "isGateway": True, "ipam": addresses},
        {"type": "multus", "capabilities": {"io.kubernetes.cri.pod-annotations": True}},
    ]
    network = {"cniVersion": "0.4.0", "name": "lab", "plugins": plugins}
    write(directory / "cni/lab.conflist", json.dumps(network))
    write(
        directory / "containerd.toml",
        f'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "{IMAGE}"\n'
        "disable_cgroup = true\ndisable_apparmor = true\nrestrict_oom_score_adj = true\n"
        f'cni = {{bin_dir = "{shared}/cni", conf_dir = "{directory}/cni"}}\n',
    )
