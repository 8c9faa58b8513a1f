"""Derives the GPU instances from the MIG devices that NVML lists."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_fabric.core.errors import Unknown

# "1c." marks a compute instance that has only a part of its GPU instance.
_PROFILE = re.compile(r"\bMIG (?:\d+c\.)?(\d+g\.\d+gb(?:[+-][a-z.,]+)?)$")
# The profiles that have a "+me" variant. Only that variant has an optical flow (OFA) engine.
_HAS_MEDIA_VARIANT = re.compile(r"1g\.\d+gb|2g\.12gb")


@dataclass(frozen=True)
class MigDevice:
    name: str  # As in "NVIDIA A100-SXM4-80GB MIG 3g.40gb".
    gpu_instance_id: int
    ofa_engines: int | None = None  # sharedOfaCount of nvmlDeviceGetAttributes.


def count_instances(devices: Sequence[MigDevice]) -> dict[str, int]:
    """Count one GPU's instances by profile. Compute instances of one GPU instance count once."""
    profiles: dict[int, str] = {}
    for device in devices:
        profile = _parse_profile(device)
        first = profiles.setdefault(device.gpu_instance_id, profile)
        if first != profile:
            raise Unknown(
                f"NVML lists GPU instance {device.gpu_instance_id} as both {first} and {profile}",
                "Run again when nothing is changing the MIG layout.",
            )
    return dict(Counter(profiles.values()))


def _parse_profile(device: MigDevice) -> str:
    match = _PROFILE.search(device.name.strip())
    if match is None:
        raise Unknown(
            f"MIG device name contains no profile: {device.name!r}",
            "Update the driver, or compare the layout with 'nvidia-smi mig -lgi'.",
        )
    # NVML does not guarantee the suffix in the name, so it is also inferred from the OFA engines.
    if device.ofa_engines and _HAS_MEDIA_VARIANT.fullmatch(match[1]):
        return f"{match[1]}+me"
    return match[1]
