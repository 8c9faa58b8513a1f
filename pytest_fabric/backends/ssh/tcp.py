"""Opens a direct TCP connection to a host."""

import errno
import socket
from typing import Any

from pytest_fabric.backends.ssh.stream import SshStream, StreamRegistry
from pytest_fabric.core.threads import call_with_timeout
from pytest_fabric.rpc.transport import UnreachableError

CHECK_HOST = "Check that the host is up and that sshd listens on its port."
_REMOTE_ERRNOS = {errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTUNREACH, errno.EHOSTDOWN}


def connect(hostname: str, port: int, timeout: float, streams: StreamRegistry) -> SshStream:
    addresses = _resolve(hostname, port, timeout)
    errors: list[OSError] = []
    for family, _, _, _, address in addresses:
        try:
            return _connect_to(family, address, timeout, len(addresses), streams)
        except OSError as error:
            errors.append(error)
    if any(isinstance(error, TimeoutError) for error in errors):
        raise create_timeout_error(timeout)
    for failure in errors:
        if failure.errno in _REMOTE_ERRNOS:
            raise create_connect_error(str(failure.strerror))
    raise UnreachableError(
        f"this machine cannot connect: {errors[0].strerror}",
        "Check its network and limits, or set `access.jump`.",
        is_node_fault=False,
    )


def create_timeout_error(timeout: float) -> UnreachableError:
    return UnreachableError(f"connection timed out after {timeout:g} s", CHECK_HOST)


def create_connect_error(reason: str) -> UnreachableError:
    return UnreachableError(f"cannot connect: {reason}", CHECK_HOST)


def create_dns_error() -> UnreachableError:
    return UnreachableError(
        "the host name does not resolve",
        "Check `nodes`, or set `access.jump` to a host that knows the name.",
        is_node_fault=False,
    )


def _connect_to(
    family: int, address: Any, timeout: float, address_count: int, streams: StreamRegistry
) -> SshStream:
    tcp_socket = socket.socket(family)
    ssh_stream = streams.add(SshStream(tcp_socket, timeout))
    try:
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read_timeout = tcp_socket.gettimeout()
        tcp_socket.settimeout(timeout / address_count)
        tcp_socket.connect(address)
        tcp_socket.settimeout(read_timeout)
    except OSError:
        ssh_stream.close()
        raise
    return ssh_stream


def _resolve(hostname: str, port: int, timeout: float) -> list[Any]:
    try:
        return call_with_timeout(
            timeout, lambda: socket.getaddrinfo(hostname, port, type=socket.SOCK_STREAM)
        )
    except (OSError, UnicodeError):
        raise create_dns_error() from None
