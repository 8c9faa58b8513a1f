"""Performs the SSH handshake on a stream, and translates its errors."""

import contextlib
import math
import traceback
from collections.abc import Iterator
from types import SimpleNamespace

from fabric import Config, Connection
from paramiko import SSHConfig, SSHException
from paramiko.ssh_exception import IncompatiblePeer

from pytest_fabric.backends.ssh.host_config import SshHostConfig
from pytest_fabric.backends.ssh.host_keys import HostKeyPolicy
from pytest_fabric.backends.ssh.identities import SshIdentities
from pytest_fabric.backends.ssh.session import SshSession
from pytest_fabric.backends.ssh.stream import SshStream
from pytest_fabric.backends.ssh.tcp import CHECK_HOST
from pytest_fabric.rpc.transport import UnreachableError

_CHECK_SSHD = "Check the host's console and sshd's log."


class ConnectionThrottledError(UnreachableError):
    """The connection closed before the SSH banner, as at MaxStartups. It may be retried."""


def log_in(
    stream: SshStream,
    host_config: SshHostConfig,
    host_key: HostKeyPolicy,
    identities: SshIdentities,
) -> SshSession:
    session = SshSession(stream, host_key.sort_algorithms)
    strategy = SimpleNamespace(
        authenticate=lambda transport: identities.log_in(transport, host_config.user)
    )
    connection = Connection(
        host_config.hostname,
        # `host_config` is already resolved, so no file is read. A Config is not thread-safe.
        config=Config(ssh_config=SSHConfig(), lazy=True),
        connect_kwargs={
            "sock": stream,
            "transport_factory": lambda *_, **__: session,
            "auth_strategy": strategy,
        },
    )
    connection.client.set_missing_host_key_policy(host_key)
    with translate_errors(session, "during the login"):
        connection.open()
    stream.remaining_bytes = math.inf
    return session


@contextlib.contextmanager
def translate_errors(session: SshSession, stage: str) -> Iterator[None]:
    """On any failure, close the connection and raise UnreachableError."""
    try:
        yield
    except Exception as error:  # A malformed packet can make paramiko raise any exception.
        was_rejected = session.is_active() and isinstance(error, SSHException)
        session.stream.shutdown()
        if session.ident is None:
            session.stream.close()
            raise
        session.join(session.stream.timeout)
        if _is_internal(error) or (
            isinstance(error, UnreachableError) and not session.stream.timed_out
        ):
            raise
        raise _explain_error(error, session, stage, was_rejected) from error


def _is_internal(error: Exception) -> bool:
    """Return whether `error` is a bug in this package, which must not be attributed to sshd."""
    if isinstance(error, UnreachableError | SSHException | OSError | EOFError):
        return False
    innermost_frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return str(innermost_frame.f_globals.get("__name__")).startswith("pytest_fabric.")


def _explain_error(
    error: Exception, session: SshSession, stage: str, was_rejected: bool
) -> UnreachableError:
    stream = session.stream
    if not session.remote_version:
        return _explain_missing_banner(stream)
    if stream.timed_out:
        return UnreachableError(f"sshd stalled for {stream.timeout:g} s {stage}", _CHECK_SSHD)
    if isinstance(error, IncompatiblePeer):
        return UnreachableError(
            f"sshd and paramiko have no algorithm in common: {error}",
            "Allow more algorithms in sshd_config.",
            is_node_fault=False,
        )
    action = "rejected the request" if was_rejected else "closed the connection"
    return UnreachableError(f"sshd {action} {stage}", _CHECK_SSHD)


def _explain_missing_banner(stream: SshStream) -> UnreachableError:
    if stream.banner and not stream.banner.startswith((b"Exceeded MaxStartups", b"Not allowed")):
        return UnreachableError(
            "the service on the port is not sshd: invalid SSH banner", "Check `access.port`."
        )
    if stream.timed_out:
        return UnreachableError(f"no SSH banner within {stream.timeout:g} s", CHECK_HOST)
    return stream.get_connect_error() or ConnectionThrottledError(
        "the connection was closed before the SSH banner", _CHECK_SSHD
    )
