"""The `dstack` section of a target."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pytest_fabric.config.fields import (
    Name,
    Names,
    NodePath,
    OneOrMany,
    Seconds,
    Section,
    Size,
    Text,
)


def _validate_volume(text: str) -> str:
    if not re.fullmatch(r"[^:\n]+:/[^:\n]*", text):
        raise ValueError(f"'{text}' is not a volume such as /opt/hpcx:/opt/hpcx or NAME:/data")
    return text


def _validate_url(text: str) -> str:
    if not re.fullmatch(r"(https?|file)://\S+", text):
        raise ValueError("must be an https, http or file URL")
    return text


Resources = dict[Literal["gpu", "cpu", "memory", "disk"], Text]


class FleetConfig(Section):
    backends: Names
    """Where dstack rents the instances, such as `crusoe` or `kubernetes`."""
    regions: Names | None = None
    """Default: any."""
    resources: Resources | None = None
    """The resources of each instance. Default: `dstack.resources`."""
    idle_duration: Annotated[Seconds, Field(ge=1, le=3600)] = 300
    """dstack terminates an instance after this idle time, even if the fleet was not deleted."""


class DstackConfig(Section):
    program: Text = "dstack"
    """The dstack CLI, which is configured with the server address and the token."""
    project: Name | None = None
    """Default: the default project of the dstack CLI."""
    fleet: Name | None = None
    """The fleet to test. It must exist, and is not modified."""
    apply_fleet: bool = False
    """Rent `fleet_to_apply` for the run instead of using `fleet`. This costs money."""
    fleet_to_apply: FleetConfig | None = None
    nodes: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of instances for the task. Default: the number of nodes in the target."""
    image: Text | None = None
    """Needs bash and Python. Default: dstack's image, which has Open MPI and nccl-tests."""
    resources: Resources = Field(default_factory=dict)
    """The resource request per instance, such as `gpu: A100:80GB:8`. Default: the GPU count."""
    shm_size: Annotated[Size, Field(ge=1 << 20)] = 16 << 30
    """The size of /dev/shm."""
    volumes: Annotated[tuple[Annotated[str, AfterValidator(_validate_volume)], ...], OneOrMany] = ()
    """Each as `INSTANCE_PATH:CONTAINER_PATH` or `NAME:CONTAINER_PATH`."""
    privileged: bool = False
    """A privileged container can read the kernel log. On Kubernetes, InfiniBand needs it."""
    downloads: dict[NodePath, Annotated[str, AfterValidator(_validate_url)]] = Field(
        default_factory=dict
    )
    """Maps a container directory to a tar URL. The tar's top directory is extracted there."""
    setup: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Commands to run in each container after the downloads. Checks inherit their exports."""
    max_duration: Annotated[Seconds, Field(ge=1)] = 12 * 3600
    """dstack terminates the task after this time."""
    idle_timeout: Annotated[Seconds, Field(ge=1)] = 180
    """The task terminates itself after one to two times this interval without a heartbeat."""
    start_timeout: Seconds = 1800
    """The timeout for provisioning, the image pull and the setup commands together."""
    command_timeout: Seconds = 120
    """The timeout for one call of the dstack CLI, and for the task to stop."""
