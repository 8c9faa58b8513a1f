"""A backend that reaches each node through a command prefix.

    access: {via: prefix}
    prefix:
      command: docker exec -i {node}

The prefix must pass its stdin and stdout to the program, and its arguments without a shell.
Everything that this module does not override, such as launching jobs with mpirun, has a default.
"""

import shlex
from collections.abc import Sequence
from typing import Annotated, override

from pydantic import AfterValidator

from pytest_fabric.cluster import Target
from pytest_fabric.cluster.extensions import (
    Backend,
    BackendSession,
    Host,
    Section,
    StatusCallback,
    SubprocessTransport,
)

PLACEHOLDER = "{node}"


def validate_command(command: str) -> str:
    if not any(PLACEHOLDER in argument for argument in shlex.split(command)):
        raise ValueError(f"must contain {PLACEHOLDER}, or every node would be the same machine")
    return command


class PrefixConfig(Section):
    command: Annotated[str, AfterValidator(validate_command)]
    """The command that runs a program on a node, with `{node}` for the node's address."""


class PrefixSession(BackendSession):
    @override
    def create_transport(self) -> SubprocessTransport:
        config: PrefixConfig = self.target.settings.prefix  # type: ignore[attr-defined]
        prefix = shlex.split(config.command)

        def build_command(host: Host, argv: Sequence[str]) -> list[str]:
            return [*(argument.replace(PLACEHOLDER, host.address) for argument in prefix), *argv]

        return SubprocessTransport(build_command, "prefix.command")


class PrefixBackend(Backend):
    config_model = PrefixConfig

    @override
    def open_session(self, target: Target, report_status: StatusCallback) -> BackendSession:
        return PrefixSession(target)


BACKEND = PrefixBackend()
