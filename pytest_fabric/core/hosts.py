"""The name and connection details of a node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    name: str  # Used in reports and test ids.
    address: str  # A host name, an ssh_config alias or a bare IP address.
    port: int | None = None
    user: str | None = None
