"""The `kubernetes` section of a target."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, Field, PlainValidator, model_validator

from pytest_fabric.config.document import parse_yaml
from pytest_fabric.config.fields import (
    AnyCase,
    Count,
    Line,
    OneOrMany,
    Seconds,
    Section,
    TcpPort,
    Text,
)
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.quantities import parse_quantity

NODE_PLACEHOLDER = "{node}"
_OBJECT_NAME_PATTERN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


def _validate_object_name(text: str) -> str:
    if not re.fullmatch(_OBJECT_NAME_PATTERN, text):
        raise ValueError(f"'{text}' is not a Kubernetes name: lower case, digits, '-' and '.'")
    return text


def _validate_attachment(text: str) -> str:
    for part in text.replace(NODE_PLACEHOLDER, "node").split("/", 1):
        _validate_object_name(part)
    return text


def _validate_quantity(text: str) -> str:
    if parse_quantity(text) is None:
        raise ValueError(f"'{text}' is not a quantity such as 100, 500m or 750Gi")
    return text


def _parse_pod_template(text: object) -> dict[str, Any]:
    """Parse `text` as typed YAML; target scalars are strings, but Kubernetes needs 1, not "1"."""
    if not isinstance(text, str):
        raise ValueError("write it as a block of text, after `pod_template: |`")
    try:
        parse_yaml(text, "its line")  # Rejects aliases, tags and duplicate keys.
        template = json.loads(json.dumps(yaml.safe_load(text), default=str))
    except (InputError, yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(str(error)) from None
    parts = template.values() if isinstance(template, dict) else [None]
    if not all(isinstance(part, dict) for part in parts) or template.keys() - {"metadata", "spec"}:
        raise ValueError(
            "must contain the mappings `metadata` and `spec` of a pod, and nothing else"
        )
    containers = template.get("spec", {}).get("containers", [])
    if not isinstance(containers, list) or not all(
        isinstance(container, dict) and "name" in container for container in containers
    ):
        raise ValueError(
            "spec.containers must be a list, each with a name; the probe container is named `main`"
        )
    if not isinstance(template.get("spec", {}).get("affinity", {}), dict):
        raise ValueError("spec.affinity must be a mapping")
    return dict(template)


ObjectName = Annotated[str, AfterValidator(_validate_object_name)]
Quantity = Annotated[Text, AfterValidator(_validate_quantity)]
PodTemplate = Annotated[
    dict[str, Any], PlainValidator(_parse_pod_template, json_schema_input_type=str)
]


class Toleration(Section):
    key: Text | None = None
    """The taint's key. Default: any."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """`Exists` matches any value."""
    value: Line | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """Default: any."""

    @model_validator(mode="after")
    def _validate_operator(self) -> "Toleration":
        if self.value if self.operator == "Exists" else not self.key:
            raise ValueError("`operator: Exists` takes no value, and `Equal` needs a key")
        return self


class OperatorNamespaces(Section):
    gpu: ObjectName | None = None
    """The namespace of NVIDIA's GPU Operator."""
    network: ObjectName | None = None
    """The namespace of NVIDIA's Network Operator."""
    mpi: ObjectName | None = None
    """The namespace of Kubeflow's MPI Operator."""


class KoordinatorConfig(Section):
    scheduler: ObjectName = "koord-scheduler"
    """The pods' schedulerName."""
    required_scope: Literal["SamePCIe"] | None = None
    """Keep a pod Pending unless its devices share this scope. Default: check the allocation."""


class KubernetesConfig(Section):
    kubeconfig: Path | None = None
    """Default: KUBECONFIG, then ~/.kube/config, then the service account of this pod."""
    context: Text | None = None
    """Default: the current one."""
    namespace: ObjectName | None = None
    """The namespace of the run's pods. Default: the context's."""
    selector: Text = "nvidia.com/gpu.present=true"
    """The label selector for the nodes, as in `kubectl get nodes -l`."""
    count: Count | None = None
    """The number of nodes that the selector must match. A broken node may lack its label."""
    os: Text | None = None
    """Words that must appear in each Node's `status.nodeInfo.osImage`."""
    node_gpus: Annotated[int, Field(ge=1, le=64)] | None = None
    """GPUs per node, if a pod requests fewer. `expect.gpus.count` is then the count per pod."""
    mig_strategy: Annotated[Literal["single", "mixed"], AnyCase] = "mixed"
    """The MIG strategy of the NVIDIA device plugin."""
    operators: OperatorNamespaces = Field(default_factory=OperatorNamespaces)
    wait_for_taints: Annotated[tuple[Text, ...], OneOrMany] = (
        "oci.oraclecloud.com/oci-rdma-health-check",
    )
    """The keys of taints that mark a node as temporarily not ready."""
    ready_timeout: Seconds = 900
    """The timeout for those taints to be removed."""
    image: Text | None = None
    """Needs Python and bash; for nccl-tests also Open MPI, ssh and sshd."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """Default: the Kubernetes default."""
    pull_secrets: Annotated[tuple[ObjectName, ...], OneOrMany] = ()
    """The names of Secrets in the namespace. They are never read."""
    tolerations: tuple[Toleration, ...] = Field(
        default_factory=lambda: (Toleration(key="nvidia.com/gpu", operator="Exists"),)
    )
    """Default: the taint nvidia.com/gpu."""
    runtime_class: ObjectName | None = None
    """The pods' runtimeClassName."""
    resources: dict[Text, Quantity] = Field(default_factory=dict)
    """Resource requests besides GPUs and virtual functions, such as `cpu: 100`."""
    virtual_function_resource: Text | None = None
    """The resource to request when `expect.rdma.devices` names VFs, such as `vf[0-15]`."""
    attachments: dict[
        Annotated[str, AfterValidator(_validate_attachment)], Annotated[int, Field(ge=1, le=256)]
    ] = Field(default_factory=dict)
    """Multus attachments, each with its number of interfaces. `{node}` is the node's name."""
    privileged: bool = False
    """Run privileged pods, which can read the kernel log and PCI configuration space."""
    host_network: bool = False
    """Run pods with hostNetwork, so that they use the node's interfaces."""
    pod_template: PodTemplate | None = None
    """Additional pod fields, as a block of YAML text. The container is named `main`."""
    koordinator: KoordinatorConfig | None = None
    launcher: Annotated[Literal["pods", "mpijob"], AnyCase] = "pods"
    """How to launch nccl-tests: with mpirun between the probe pods, or as an MPIJob."""
    ssh_port: TcpPort = 2222
    """The port of the sshd that pods run for mpirun."""
    rack_label: Text | None = None
    """An MPIJob's hosts are ordered by this label of their nodes."""
    start_timeout: Seconds = 900
    """The timeout for a pod to start, including the image pull."""
    idle_timeout: Seconds = 300
    """A pod exits after this time without a connection."""
    lifetime: Seconds = 12 * 3600
    """Kubernetes terminates a pod after this time."""

    def list_attachments(self, node: str) -> list[str]:
        """Return the attachment name of each pod interface on `node`."""
        names = self.attachments.items()
        return [name.replace(NODE_PLACEHOLDER, node) for name, count in names for _ in range(count)]
