"""Parses dstack's task and fleet JSON. Other fields may contain secrets and are dropped."""

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.requests import SchedulerQuery

INSTANCES_QUERY = SchedulerQuery("dstack", "instances")
_FINAL_STATUSES = ("done", "failed", "terminated", "aborted")


class _DstackModel(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, defer_build=True)


class DstackInstance(_DstackModel):
    """The provisioning data of a job's instance."""

    instance_id: str
    backend: str
    region: str
    type: str = Field(validation_alias=AliasPath("instance_type", "name"))
    hostname: str | None = None
    internal_ip: str | None = None


class JobSubmission(_DstackModel):
    status: str
    termination_reason: str | None = None
    termination_reason_message: str | None = None
    exit_status: int | None = None
    instance: DstackInstance | None = Field(None, validation_alias="job_provisioning_data")

    @property
    def is_ending(self) -> bool:
        return self.status in ("terminating", *_FINAL_STATUSES)


class DstackJob(_DstackModel):
    rank: int = Field(validation_alias=AliasPath("job_spec", "job_num"))
    name: str = Field(validation_alias=AliasPath("job_spec", "job_name"))
    latest: JobSubmission = Field(validation_alias=AliasPath("job_submissions", -1))


class DstackTask(_DstackModel):
    status: str
    jobs: list[DstackJob]

    @property
    def has_ended(self) -> bool:
        return self.status in _FINAL_STATUSES

    @property
    def is_ending(self) -> bool:
        ending = self.has_ended or self.status == "terminating"
        return ending or any(job.latest.is_ending for job in self.jobs)

    @property
    def first_terminated_job(self) -> DstackJob | None:
        """The job that terminated first, which caused the server to terminate the others."""
        ended = [job for job in self.jobs if job.latest.termination_reason]
        self_terminated = [
            job for job in ended if job.latest.termination_reason != "terminated_by_server"
        ]
        return next(iter(self_terminated or ended), None)


class FleetMember(_DstackModel):
    name: str
    status: str
    hostname: str | None = None


class DstackFleet(_DstackModel):
    name: str
    instances: list[FleetMember]

    @property
    def members(self) -> list[FleetMember]:
        return [instance for instance in self.instances if instance.status != "terminated"]


class TaskPlacement(_DstackModel):
    """The response to INSTANCES_QUERY."""

    task: str
    fleet: DstackFleet
    instances: dict[str, DstackInstance]  # By node.

    @property
    def unused_instances(self) -> list[str]:
        """The names of the fleet's instances that the task does not use."""
        members, used_instances = self.fleet.members, self.instances.values()
        if len(members) <= len(used_instances):
            return []
        used = {instance.hostname for instance in used_instances} - {None}
        unused_names = [instance.name for instance in members if instance.hostname not in used]
        return unused_names or [
            instance.name for instance in members[len(used_instances) :]
        ]  # The instances share one hostname.


def parse_response[Said: _DstackModel](model: type[Said], output: str) -> Said:
    """Parse the JSON in `output` as `model`, skipping any update notice before it."""
    try:
        return model.model_validate_json(output[output.find("{") :])
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"])) or "document"
        reason = f"cannot parse dstack's response ({location}: {first_error['msg']})"
        raise Unknown(reason, "Use dstack 0.22 or later.") from None
