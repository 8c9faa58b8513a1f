"""Fakes of Kubeflow's MPI Operator and Koordinator's scheduler, which have no package.

They create the objects that the real controllers are documented to create. The pods are real.
"""

import json
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.lab.common import make_key

MPI_JOBS = "/apis/kubeflow.org/v2beta1/mpijobs"


@contextmanager
def run_reconcile_loop(reconcile):
    """Call `reconcile` in a loop, ignoring API errors for objects that were just deleted."""
    stop = threading.Event()

    def run_loop():
        while not stop.wait(0.2):
            with suppress(AssertionError):
                reconcile()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class MpiOperator:
    def __init__(self, lab):
        self.seen = {}  # Every MPIJob, by its uid.
        self._lab = lab

    def __call__(self):
        for job in self._lab.list_objects(MPI_JOBS):
            if job["metadata"]["uid"] not in self.seen:
                self.seen[job["metadata"]["uid"]] = job
                self._start(job)

    def _start(self, job):
        name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
        owner = {key: job[key] for key in ("apiVersion", "kind")}
        owner |= {"name": name, "uid": job["metadata"]["uid"], "blockOwnerDeletion": True}

        def create(kind, suffix, metadata=(), root="/api/v1", **body):
            metadata = {**dict(metadata), "name": name + suffix, "ownerReferences": [owner]}
            path = f"{root}/namespaces/{namespace}/{kind}"
            self._lab.call("POST", path, {"metadata": metadata, **body})

        spec = job["spec"]
        launcher, worker = (spec["mpiReplicaSpecs"][role] for role in ("Launcher", "Worker"))
        workers = [f"-worker-{number}" for number in range(worker["replicas"])]
        slots = spec["slotsPerWorker"]
        hostfile = "".join(f"{name}{w}.{name}.{namespace}.svc slots={slots}\n" for w in workers)
        create("configmaps", "-config", data={"hostfile": hostfile})
        create("secrets", "-ssh", stringData=_generate_keys())
        selector = {"training.kubeflow.org/job-name": name}
        create("services", "", spec={"clusterIP": "None", "selector": selector})
        for suffix in workers:
            pod = _build_pod(worker, name, suffix, selector)
            create("pods", suffix, pod["metadata"], spec=pod["spec"])
        pod = _build_pod(launcher, name, "-launcher", selector)
        _mount(pod["spec"], "mpi-job-config", "/etc/mpi", configMap={"name": f"{name}-config"})
        pod["spec"]["containers"][0]["env"] += [
            {"name": "OMPI_MCA_orte_default_hostfile", "value": "/etc/mpi/hostfile"},
            {"name": "OMPI_MCA_orte_set_default_slots", "value": str(slots)},
        ]
        limits = {
            k: v for k, v in spec["runPolicy"].items() if k not in ("cleanPodPolicy", "suspend")
        }
        create("jobs", "-launcher", root="/apis/batch/v1", spec={**limits, "template": pod})


def _generate_keys():
    with tempfile.TemporaryDirectory() as directory:
        key = Path(directory) / "key"
        public = make_key(key, "ecdsa") + "\n"
        return {"id_rsa": key.read_text(), "id_rsa.pub": public, "authorized_keys": public}


def _build_pod(replica, name, suffix, labels):
    pod = json.loads(json.dumps(replica["template"]))
    pod["metadata"]["labels"] |= labels
    pod["spec"].update(
        hostname=name + suffix, subdomain=name, restartPolicy=replica["restartPolicy"]
    )
    secret = {"secretName": f"{name}-ssh", "defaultMode": 0o600}
    _mount(pod["spec"], "ssh-auth", "/root/.ssh", secret=secret)
    return pod


def _mount(spec, name, path, **source):
    spec["volumes"].append({"name": name, **source})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})


def bind_koordinator_pods(lab, annotations_by_node):
    """Bind each pending koord-scheduler pod to its node, with that node's allocation."""
    for pod in lab.list_objects(
        "/api/v1/pods?fieldSelector=spec.schedulerName=koord-scheduler,spec.nodeName="
    ):
        affinity = pod["spec"]["affinity"]["nodeAffinity"]
        (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        (node,) = term["matchFields"][0]["values"]
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        binding = {
            "metadata": {"name": name, "annotations": annotations_by_node[node]},
            "target": {"kind": "Node", "name": node},
        }
        lab.call("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/binding", binding)
