"""Opens authenticated sessions, with one shared connection to each jump host."""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from paramiko import ChannelException, SSHException
from paramiko.common import OPEN_FAILED_CONNECT_FAILED

from pytest_fabric.backends.ssh import tcp
from pytest_fabric.backends.ssh.host_config import SshHostConfig
from pytest_fabric.backends.ssh.host_keys import HostKeyPolicy, KnownHostsCache
from pytest_fabric.backends.ssh.identities import SshIdentities
from pytest_fabric.backends.ssh.login import ConnectionThrottledError, log_in
from pytest_fabric.backends.ssh.proxy import ProxyCommandStream
from pytest_fabric.backends.ssh.session import SshSession
from pytest_fabric.backends.ssh.single_flight import SingleFlightCache
from pytest_fabric.backends.ssh.stream import SshStream, StreamRegistry, TunnelStream
from pytest_fabric.rpc.transport import UnreachableError

_DNS_ERROR_MESSAGES = ("not known", "name resolution", "No address")


@dataclass
class _JumpHostState:
    lock: threading.Lock = field(default_factory=threading.Lock)
    session: SshSession | None = None
    failure: UnreachableError | None = None
    failed_at: float = 0.0


class SshConnector:
    def __init__(self, timeout: float, streams: StreamRegistry) -> None:
        self._timeout, self._streams = timeout, streams
        self._host_key_files = KnownHostsCache()
        self._identities: SingleFlightCache[SshIdentities] = SingleFlightCache()
        self._jumps: dict[SshHostConfig, _JumpHostState] = {}

    def connect[Result](
        self, host_config: SshHostConfig, start: Callable[[SshSession], Result]
    ) -> Result:
        """Log in and call `start`. Attribute a failure to the jump host if it is unresponsive."""
        if host_config.jump is None:
            return start(self._log_in(host_config, None))
        for _ in range(2):
            jump = self._get_jump_session(host_config.jump)
            try:
                return start(self._log_in(host_config, jump))
            except UnreachableError:
                if jump.stream.is_responsive():
                    raise
                if jump.stream.closed_at is None:
                    raise _attribute_to_jump_host(
                        host_config.jump, self._create_timeout_error()
                    ) from None
        error = UnreachableError(
            "the connection was lost repeatedly", "Check sshd's log on that host."
        )
        raise _attribute_to_jump_host(host_config.jump, error)

    def _get_jump_session(self, host_config: SshHostConfig) -> SshSession:
        jump = self._jumps.setdefault(host_config, _JumpHostState())
        with jump.lock:
            if jump.session and (ended_at := jump.session.stream.closed_at) is not None:
                if jump.session.stream.timed_out:
                    jump.failure, jump.failed_at = self._create_timeout_error(), ended_at
                jump.session = None
            if jump.session:
                return jump.session
            # A recent failure is cached, so that the nodes behind it share one timeout.
            if jump.failure and time.monotonic() - jump.failed_at < self._timeout:
                raise _attribute_to_jump_host(host_config, jump.failure)
            try:
                session = jump.session = self.connect(host_config, lambda session: session)
            except UnreachableError as error:
                jump.failure, jump.failed_at = error, time.monotonic()
                raise _attribute_to_jump_host(host_config, error) from error
            session.enable_keepalive()
            return session

    def _create_timeout_error(self) -> UnreachableError:
        return UnreachableError("keepalive timeout", tcp.CHECK_HOST)

    def _log_in(self, host_config: SshHostConfig, jump: SshSession | None) -> SshSession:
        host_key = HostKeyPolicy(host_config, self._host_key_files, self._timeout)
        identities = self._identities.get(
            host_config.credentials, lambda: SshIdentities(host_config.credentials, self._timeout)
        )
        deadline, max_backoff_seconds = time.monotonic() + self._timeout, 0.2
        while True:
            try:
                return log_in(
                    self._open_stream(host_config, jump), host_config, host_key, identities
                )
            except ConnectionThrottledError:
                backoff_seconds = random.uniform(max_backoff_seconds / 2, max_backoff_seconds)
                if time.monotonic() + backoff_seconds > deadline or self._streams.closed.wait(
                    backoff_seconds
                ):
                    raise
                max_backoff_seconds = min(2 * max_backoff_seconds, 2.0)

    def _open_stream(self, host_config: SshHostConfig, jump: SshSession | None) -> SshStream:
        if jump and host_config.jump:
            return self._streams.add(self._open_tunnel(host_config, jump, host_config.jump))
        if host_config.proxy_command is None:
            return tcp.connect(host_config.hostname, host_config.port, self._timeout, self._streams)
        try:
            return self._streams.add(
                ProxyCommandStream(host_config.proxy_command, host_config.hostname, self._timeout)
            )
        except OSError as error:
            raise UnreachableError(
                f"cannot start ProxyCommand: {error.strerror}",
                "Check $SHELL and this machine's limits.",
                is_node_fault=False,
            ) from error

    def _open_tunnel(
        self, host_config: SshHostConfig, jump: SshSession, jump_config: SshHostConfig
    ) -> SshStream:
        try:
            channel = jump.open_tunnel(host_config.hostname, host_config.port)
            return TunnelStream(channel, jump.stream, _describe_jump_host(jump_config))
        except ChannelException as error:
            if any(message in error.text for message in _DNS_ERROR_MESSAGES):
                raise tcp.create_dns_error() from error
            if error.code == OPEN_FAILED_CONNECT_FAILED and "open files" not in error.text:
                raise tcp.create_connect_error(error.text) from error
            rejection = UnreachableError(
                f"it does not forward the connection: {error.text}",
                "Check AllowTcpForwarding, PermitOpen and the limit on open files there.",
            )
            raise _attribute_to_jump_host(jump_config, rejection) from error
        except SSHException as error:
            raise tcp.create_timeout_error(self._timeout) from error


class _JumpHostError(UnreachableError):
    """Its `reason` names the jump host that failed."""


def _attribute_to_jump_host(
    host_config: SshHostConfig, failure: UnreachableError
) -> UnreachableError:
    reason = failure.reason
    if not isinstance(failure, _JumpHostError):  # In a chain, name the hop that failed.
        reason = f"{_describe_jump_host(host_config)}: {reason}"
    return _JumpHostError(reason, failure.next_step, is_node_fault=False)


def _describe_jump_host(jump: SshHostConfig) -> str:
    port = "" if jump.port == 22 else f" port {jump.port}"
    return f"jump host {jump.user}@{jump.hostname}{port}"
