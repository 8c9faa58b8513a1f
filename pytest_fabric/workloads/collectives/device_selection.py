"""Matches devices against NCCL_IB_HCA and NCCL_SOCKET_IFNAME, with NCCL's rules."""

import re
from collections.abc import Iterable
from functools import lru_cache

_MAX_ENTRIES = 32


def select_devices(setting: str, devices: Iterable[str]) -> list[str]:
    """Return the `devices` that `setting` selects: interfaces, or ports such as "mlx5_1:1".

    Without a leading "=", a name is a prefix even with a port: mlx5_1:1 also selects mlx5_10:1.
    """
    return [device for device in devices if _matches_setting(setting, device)]


@lru_cache(maxsize=4096)
def _matches_setting(setting: str, device: str) -> bool:
    is_exclusion = setting.startswith("^")
    setting = setting.removeprefix("^")
    is_exact = setting.startswith("=")
    entries = [entry.split(":") for entry in setting.removeprefix("=").split(",")]
    patterns = [(name, _parse_port_number(rest)) for name, *rest in entries if name][:_MAX_ENTRIES]
    name, *rest = device.split(":")
    is_listed = not patterns or any(
        (name == prefix if is_exact else name.startswith(prefix))
        and (port is None or _parse_port_number(rest) in (None, port))
        for prefix, port in patterns
    )
    return is_listed != is_exclusion


def _parse_port_number(fields: list[str]) -> int | None:
    if not fields or not fields[0]:
        return None
    digits = re.match(r"\s*(\d{1,9})", fields[0])  # NCCL parses it with atoi().
    return int(digits[1]) if digits else 0
