"""Real sshd servers on loopback, run as the current user.

with Servers(tmp_path) as servers:
    node = servers.start("node1", "MaxAuthTries 2", env={"PATH": "/usr/bin"})
    SshTransport(Access(ssh_config=servers.ssh_config)).open(node.host, ["true"])
"""

import contextlib
import getpass
import os
import pwd
import secrets
import signal
import socket
import subprocess
from pathlib import Path

from pytest_fabric.core.hosts import Host
from tests.lab.common import describe_missing_programs, find_program, make_key, wait_until, write


def get_skip_reason():
    """Return the reason why sshd cannot run here, or None."""
    if pwd.getpwuid(os.getuid()).pw_shell.endswith(("/nologin", "/false")):
        return "needs an account with a login shell"
    return describe_missing_programs("sshd", "ssh", "ssh-keygen", "ssh-agent")


class SshServers:
    """Manages servers. `ssh_config` has an alias for each, and uses none of the user's files."""

    def __init__(self, directory):
        self.directory = directory
        self.user = getpass.getuser()
        self.key = directory / "id_ed25519"
        self.authorized_keys = write(directory / "authorized_keys", f"{make_key(self.key)}\n")
        self.known_hosts = write(directory / "known_hosts", "")
        self.ssh_config = write(
            directory / "ssh_config",
            f'IdentityFile "{self.key}"\nIdentityAgent none\nGlobalKnownHostsFile /dev/null\n'
            f'UserKnownHostsFile "{self.known_hosts}"\n',
        )
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._started:
            server.stop()

    def start(self, name, *options, env=None, key_types=("ed25519",), address="127.0.0.1"):
        """Start a server with the sshd_config lines `options`. `env` becomes its SetEnv line."""
        server = SshServer(self.directory / name, address, key_types)
        variables = {"HOME": server.directory, **(env or {})}
        settings = [
            *options,
            *(f'HostKey "{server.directory}/{key_type}"' for key_type in key_types),
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            "SetEnv " + " ".join(f'"{key}={value}"' for key, value in variables.items()),
            *("PidFile none", "UsePAM no", "StrictModes no", "PermitUserRC no"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no"),
        ]
        write(server.config, "\n".join(settings) + "\n")
        self._started.append(server)
        server.start()
        with self.known_hosts.open("a") as file:
            file.writelines(
                f"{server.known_hosts_name} {key}\n" for key in server.public_keys.values()
            )
        with self.ssh_config.open("a") as file:
            file.write(f"Host {name}\n  HostName {address}\n  Port {server.port}\n")
        return server


class SshServer:
    def __init__(self, directory, address, key_types):
        self.directory, self.address = directory, address
        self.config, self.log = directory / "sshd_config", directory / "sshd.log"
        self.public_keys = {
            key_type: make_key(directory / key_type, key_type) for key_type in key_types
        }
        self.port = find_free_port(address)
        self.known_hosts_name = f"[{address}]:{self.port}"
        self.host = Host(directory.name, address, self.port)
        self._process = None

    def start(self):
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # Root's sshd does not start without it.
        command = [find_program("sshd"), "-D", "-f", self.config, "-E", write(self.log, "")]
        command += ["-o", f"ListenAddress {self.known_hosts_name}"]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        wait_until(
            lambda: "Server listening" in self.log.read_text() or self._process.poll() is not None,
            "sshd to listen",
        )
        assert self._process.poll() is None, self.log.read_text()

    def stop(self):
        """Kill sshd with all its sessions and their processes, as a power loss would."""
        if self._process.poll() is None:
            self.signal(signal.SIGKILL)
            self._process.wait()

    def signal(self, number):
        """Send signal `number` to sshd and its descendants. SIGSTOP simulates a frozen host."""
        for pid in _list_process_tree(self._process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def count_logins(self):
        return self.log.read_text().count("Accepted publickey")


def find_free_port(address="127.0.0.1"):
    """Return an unused port below the ephemeral range, which the kernel does not assign."""
    for _ in range(100):
        port, family = (
            12000 + secrets.randbelow(18000),
            socket.AF_INET6 if ":" in address else socket.AF_INET,
        )
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, port))
            return port
    raise OSError(f"no free port on {address}")


def _list_process_tree(pid):
    children = []
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [
        pid,
        *(descendant for child in children for descendant in _list_process_tree(int(child))),
    ]
