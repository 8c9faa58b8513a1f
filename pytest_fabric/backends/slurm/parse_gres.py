"""Parses Slurm's generic resources: a node's Gres, its gres.conf, and a job's devices."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pytest_fabric.core.errors import InputError, Unknown
from pytest_fabric.core.hostlist import expand

WHOLE_GPU = ""  # The profile of a GPU that has no MIG instances.
_MAX_NAME_COUNT = 1 << 16
_ENTRY = re.compile(r"(?:[^,()]|\([^()]*\))+")
_GPU = re.compile(
    r"gpu(?::(?P<type>[^:()]+))??(?::no_consume)?:(?P<count>[0-9]{1,6})"
    r"(?:\(S:(?P<sockets>[0-9,-]+)\))?"
)
_PROFILE = re.compile(r"(?<![a-z0-9])[0-9]g(?:\.[0-9]+gb)?(?![a-z0-9])")
_MODEL = re.compile(r"(?<![a-z0-9])(?:g[bh]|[abhlv])[0-9]{2,3}(?![0-9])")
_DEVICE_LINE = re.compile(
    r"^(?:GPU (?P<index>\d+): (?P<model>.+?)| +MIG (?P<profile>\S+) +Device +\d+:) "
    r"\(UUID: (?P<uuid>[^)\s]+)\)",
    re.M,
)


def extract_mig_profile(name: str) -> str:
    """Return the MIG profile in a type name such as nvidia_a100_3g.20gb, or WHOLE_GPU."""
    match = _PROFILE.search(name.lower())
    return match[0] if match else WHOLE_GPU


@dataclass(frozen=True)
class GresGpuType:
    name: str  # Empty for plain `gpu:8`.
    count: int
    sockets: frozenset[int] = frozenset()

    @property
    def label(self) -> str:
        return f"gpu:{self.name}" if self.name else "gpu"

    def __str__(self) -> str:
        return f"{self.label}:{self.count}"

    def resolve_profile(self, known_profiles: Iterable[str]) -> str:
        """Return this type's MIG profile. `3g` resolves to a unique 3g.* in `known_profiles`."""
        short_profile = extract_mig_profile(self.name)
        longer = [
            profile
            for profile in known_profiles
            if short_profile and profile.startswith(f"{short_profile}.")
        ]
        return longer[0] if len(longer) == 1 else short_profile

    def is_inconsistent_with(self, model: str) -> bool:
        """Return whether the type name contains another GPU model, such as `h100` for an A100."""
        return any(token not in model.lower() for token in _MODEL.findall(self.name.lower()))


@dataclass(frozen=True)
class Gres:
    gpus: tuple[GresGpuType, ...]
    others: tuple[str, ...] = ()  # Such as shard:32.

    def __str__(self) -> str:
        return ",".join([*map(str, self.gpus), *self.others]) or "(null)"

    @property
    def total(self) -> int:
        return sum(gpu_type.count for gpu_type in self.gpus)

    @property
    def count_by_label(self) -> Counter[str]:
        return _sum_counts((gpu_type.label.lower(), gpu_type.count) for gpu_type in self.gpus)

    def count_by_profile(self, known_profiles: Iterable[str]) -> Counter[str]:
        return _sum_counts(
            (gpu_type.resolve_profile(known_profiles), gpu_type.count) for gpu_type in self.gpus
        )


def _sum_counts(counts: Iterable[tuple[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for key, count in counts:
        total[key] += count
    return +total


def count_schedulable_devices(gpus: Iterable[Mapping[str, int] | None]) -> Counter[str]:
    """Count devices by profile. `gpus` has each GPU's MIG instances, or None without MIG."""
    gpu_counts = ({WHOLE_GPU: 1} if instances is None else instances for instances in gpus)
    return _sum_counts(
        (extract_mig_profile(name), count)
        for counts in gpu_counts
        for name, count in counts.items()
    )


def parse_gres(text: str) -> Gres:
    """Parse the value of a node's Gres field.

    >>> str(parse_gres("gpu:3g.40gb:8(S:0,1),shard:64(S:0-1)"))
    'gpu:3g.40gb:8,shard:64'
    """
    gpus, others = [], []
    entries = [] if text == "(null)" else _ENTRY.findall(text)
    invalid_error = Unknown(f"invalid value for Gres: {text[:80]!r}")
    if entries and ",".join(entries) != text:
        raise invalid_error
    for entry in entries:
        if entry.partition(":")[0] != "gpu":
            others.append(entry.partition("(")[0])
        elif match := _GPU.fullmatch(entry):
            sockets = _expand_hostlist(f"[{match['sockets']}]") if match["sockets"] else []
            gpu_type = GresGpuType(
                match["type"] or "", int(match["count"]), frozenset(map(int, sockets))
            )
            gpus.append(gpu_type)
        else:
            raise invalid_error
    return Gres(tuple(gpus), tuple(others))


def _expand_hostlist(expression: str) -> list[str]:
    try:
        return expand(expression, _MAX_NAME_COUNT)
    except InputError as error:
        raise Unknown(f"invalid Slurm hostlist: {error}") from None


def parse_autodetect(gres_conf: str, node: str) -> str:
    """Return the AutoDetect mode of `node`. A line for the node overrides the global one."""
    modes = {}
    lines = re.sub(r"#.*", "", gres_conf).replace("\\\n", " ").splitlines()
    for line in lines:
        keys = {key.lower(): value for key, value in re.findall(r'\b(\w+)\s*=\s*"?([^\s"]+)', line)}
        if "autodetect" in keys and node in _expand_hostlist(keys.get("nodename", node)):
            modes["nodename" in keys] = keys["autodetect"].lower()
    if True not in modes and any(line.lower().split()[:1] == ["include"] for line in lines):
        raise Unknown(
            "gres.conf includes another file, which may set AutoDetect",
            "Set AutoDetect for the node in gres.conf itself, or leave out slurm.autodetect.",
        )
    return modes[max(modes)] if modes else "off"


@dataclass(frozen=True)
class JobDevice:
    index: str  # The index of the physical GPU.
    model: str
    profile: str
    uuid: str

    def __str__(self) -> str:
        return f"MIG {self.profile}" if self.profile else self.model


@dataclass(frozen=True)
class JobGpuView:
    """The output of one task: CUDA_VISIBLE_DEVICES, `nvidia-smi -L` and its exit status."""

    cuda_visible_devices: str | None
    listed: tuple[JobDevice, ...]
    error: str  # Empty if nvidia-smi succeeded.

    @property
    def visible(self) -> tuple[JobDevice, ...]:
        """The listed devices that CUDA_VISIBLE_DEVICES selects."""
        if self.cuda_visible_devices is None:
            return self.listed
        selected = self.cuda_visible_devices.split(",")
        return tuple(
            device for device in self.listed if device.index in selected or device.uuid in selected
        )


def split_by_node(output: str) -> dict[str, str]:
    """Split `output` by the node name that prefixes each line."""
    lines = defaultdict(list)
    for node, line in re.findall(r"^([^\s|]+)\|(.*\n)", output, re.M):
        lines[node].append(line)
    return {node: "".join(node_lines) for node, node_lines in lines.items()}


def parse_job_view(text: str) -> JobGpuView:
    match = re.fullmatch(r"CUDA_VISIBLE_DEVICES(?:=(.*))?\n((?:.*\n)*)status (\d+)\n", text)
    if match is None:
        raise Unknown("the job's output is truncated")
    variable, listing, status = match.groups()
    message = " ".join(listing.split())[-200:] or f"exit status {status}"
    if status == "127":
        raise Unknown(f"the job cannot run nvidia-smi: {message}", "Put it on the PATH of jobs.")
    devices: list[JobDevice] = []
    for line in _DEVICE_LINE.finditer(listing):
        if line["model"]:
            devices.append(JobDevice(line["index"], line["model"], WHOLE_GPU, line["uuid"]))
        elif devices:  # MIG instances replace their parent GPU in the list.
            gpu = devices[-1] if devices[-1].profile else devices.pop()
            devices.append(
                JobDevice(gpu.index, gpu.model, extract_mig_profile(line["profile"]), line["uuid"])
            )
    return JobGpuView(variable, tuple(devices), "" if status == "0" else message)
