"""The backend of `access.via: local`."""

from typing import TYPE_CHECKING, override

from pytest_fabric.backends.protocol import Backend, BackendSession, StatusCallback
from pytest_fabric.config.target import Target
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hosts import Host

if TYPE_CHECKING:
    from pytest_fabric.rpc.transport import Transport

_SINGLE_NODE_MESSAGE = "access.via: local reaches one node, this machine"


class LocalSession(BackendSession):
    @override
    def discover_nodes(self) -> tuple[Host, ...]:
        return (Host("localhost", "localhost"),)

    @override
    def create_transport(self) -> "Transport":
        from pytest_fabric.backends.local.transport import LocalTransport  # Slow to import.

        access = self.target.settings.access
        return LocalTransport(access.python if "python" in access.model_fields_set else None)


class LocalBackend(Backend):
    @override
    def open_session(self, target: Target, report_status: StatusCallback) -> BackendSession:
        return LocalSession(target)

    @override
    def validate_target(self, target: Target) -> None:
        if len(target.hosts) > 1:
            raise target.document.make_error(("nodes",), _SINGLE_NODE_MESSAGE)

    @override
    def validate_nodes(self, target: Target) -> None:
        if len(target.hosts) > 1:
            raise InputError(f"--fabric-nodes: {_SINGLE_NODE_MESSAGE}")


BACKEND = LocalBackend()
