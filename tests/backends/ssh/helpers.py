import contextlib
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import UnreachableError

SHORT_TIMEOUT = "1.5"  # A connect_timeout for tests that let it expire.
LOGIN_TIMEOUT = "3"  # The same, for tests in which a real login must succeed first.


def read_all(pipe):
    return b"".join(iter(pipe.receive, b""))


def can_connect(transport, host):
    with contextlib.closing(transport.open(host, ["echo", "hello"])) as pipe:
        return read_all(pipe) == b"hello\n"


def capture_connect_error(transport, host):
    with pytest.raises(UnreachableError) as raised:
        transport.open(host, ["true"])
    return raised.value


def map_hosts_concurrently(function, transport, hosts):
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(lambda host: function(transport, host), hosts))


def run_ssh_keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *arguments], check=True, capture_output=True)


def can_openssh_connect(servers, name):
    command = ["ssh", "-n", "-F", servers.ssh_config, "-o", "BatchMode=yes", name, "true"]
    return subprocess.run(command, capture_output=True).returncode == 0


class StalledServer:
    """Sends `banner` to each client, then keeps the connection open and idle."""

    def __init__(self, banner=b""):
        self._banner = banner
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.host = Host("fake", "127.0.0.1", self._listener.getsockname()[1])
        self.clients = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for stream in (self._listener, *self.clients):
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)
            stream.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.clients.append(client)
                client.sendall(self._banner)
