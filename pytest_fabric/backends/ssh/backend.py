"""The backend of `access.via: ssh`."""

from typing import TYPE_CHECKING, override

from pytest_fabric.backends.protocol import Backend, BackendSession, StatusCallback
from pytest_fabric.config.target import Target

if TYPE_CHECKING:
    from pytest_fabric.rpc.transport import Transport


class SshBackendSession(BackendSession):
    @override
    def create_transport(self) -> "Transport":
        from pytest_fabric.backends.ssh.transport import SshTransport  # Slow to import.

        transport = SshTransport(self.target.settings.access)
        transport.require_file_descriptors(self.target.hosts)
        return transport


class SshBackend(Backend):
    @override
    def open_session(self, target: Target, report_status: StatusCallback) -> BackendSession:
        return SshBackendSession(target)


BACKEND = SshBackend()
