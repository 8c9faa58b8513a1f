"""Starts programs on nodes over SSH."""

import contextlib
import os
import resource
from collections.abc import Sequence

from pytest_fabric.backends.ssh.connector import SshConnector
from pytest_fabric.backends.ssh.limiter import ConnectionLimiter
from pytest_fabric.backends.ssh.pipe import SshPipe
from pytest_fabric.backends.ssh.resolver import SshConfigResolver
from pytest_fabric.backends.ssh.stream import StreamRegistry
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import Pipe, UnreachableError

_SPARE_FILES = 64  # For ssh-agent, jump hosts, xdist's workers and the run directory.
_MAX_FILES_PER_HOST = 8  # The peak, while `ssh -G` runs for the host.


class SshTransport:
    def __init__(self, access: AccessConfig) -> None:
        self._resolver = SshConfigResolver(access)
        self._limiter = ConnectionLimiter(admission_seconds=access.connect_timeout / 8)
        self._streams = StreamRegistry()
        self._connector = SshConnector(access.connect_timeout, self._streams)

    def require_file_descriptors(self, hosts: Sequence[Host]) -> None:
        """Raise InputError if RLIMIT_NOFILE is so low that healthy `hosts` would be unreachable."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        reserved_count = len(os.listdir("/dev/fd")) + _SPARE_FILES
        if not 0 <= limit < reserved_count + _MAX_FILES_PER_HOST * len(hosts):
            return
        required_count = reserved_count + sum(map(self._count_file_descriptors, hosts))
        if limit < required_count:
            raise InputError(
                f"{len(hosts)} nodes need {required_count} open files on this machine, and its "
                f"limit is {limit}. Raise it (`ulimit -n`), or set access.jump, which needs no "
                "file descriptor for each node."
            )

    def _count_file_descriptors(self, host: Host) -> int:
        try:
            host_config = self._resolver.resolve(host)
        except UnreachableError:  # `open` reports the error.
            return 0
        return 0 if host_config.jump else 2 if host_config.proxy_command else 1

    def preload_config(self, host: Host) -> None:
        """Cache the settings of `host`, so that ssh_config may be deleted. Ignore errors."""
        with contextlib.suppress(UnreachableError):
            self._resolver.resolve(host)

    def open(self, host: Host, argv: Sequence[str]) -> Pipe:
        with self._limiter.acquire_slot():
            self._streams.require_open()
            try:
                host_config = self._resolver.resolve(host)
                return self._connector.connect(host_config, lambda session: SshPipe(session, argv))
            except UnreachableError:
                self._streams.require_open()  # A local shutdown is not a fault of the node.
                raise

    def close(self) -> None:
        self._streams.shutdown_all()
        self._limiter.close()
