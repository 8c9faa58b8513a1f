"""A real dstack server on a lab's head node, with the lab's nodes as an SSH fleet.

The server has no external route. LAB_DSTACK names a virtual environment with `dstack[server]`.
Debian packages: those of hosts.py, and curl.
"""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import yaml

from tests.lab import hosts
from tests.lab.common import SYSTEM_PATH, describe_missing_programs, wait_until, write

FLEET = "lab"
_PAUSE_SECONDS = 0.3  # Limits the CPU time that polling takes from the server.
_TOKEN, _URL = "token-of-the-lab-0123456789", "http://127.0.0.1:3000"
# Disables downloads and ambient credentials. Sentry and OpenTelemetry are off by default.
_OFFLINE_ENVIRONMENT = {
    "DSTACK_DEFAULT_CREDS_DISABLED": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GRPC_ENABLE_FORK_SUPPORT": "false",
    "GPUHUNT_CATALOG_URL": "file:///no-catalog",
    "DSTACK_SERVER_DEFAULT_DOCKER_REGISTRY": "localhost:5000",
    "DSTACK_RUNNER_DOWNLOAD_URL": "file:///no-runner",
}
_SYSTEMCTL = (
    '#!/bin/sh\n[ "$1" != restart ] || setsid -f dstack-shim >/run/shim.log 2>&1 </dev/null\n'
)
_MOUNT_HEAD_FILES = (
    'for file in passwd hosts resolv.conf nsswitch.conf; do mount --bind "$0/$file" "/etc/$file" '
    '|| exit; done; exec "$@"'
)
# The server polls each job every 5 to 15 seconds, which is not configurable.
_FAST_POLLING_SERVER = """\
from datetime import timedelta
from dstack._internal.cli.main import main
from dstack._internal.server.background.pipeline_tasks.base import Fetcher
original_init = Fetcher.__init__
def init_with_short_interval(self, *arguments, **keywords):
    original_init(self, *arguments, **keywords)
    self._min_processing_interval, self._fetch_delays = timedelta(seconds=1), [0.5, 1]
Fetcher.__init__ = init_with_short_interval
main()
"""
_VALIDATE = """\
import json, sys
from dstack._internal.core.models.configurations import parse_apply_configuration
from dstack._internal.utils.interpolator import VariablesInterpolator
models = list(map(parse_apply_configuration, json.load(sys.stdin)))
for commands in (model.commands for model in models if model.type == "task"):
    commands[:] = map(VariablesInterpolator({}).interpolate_or_error, commands)
print(json.dumps([model.model_dump(mode="json") for model in models]))
"""


def get_bin_directory():
    return Path(os.environ["LAB_DSTACK"]).resolve() / "bin"


def get_install_skip_reason():
    """Return a skip reason if dstack is not installed, or None."""
    return None if os.environ.get("LAB_DSTACK") else "needs dstack: set LAB_DSTACK"


def get_skip_reason():
    return get_install_skip_reason() or describe_missing_programs("curl") or hosts.get_skip_reason()


def validate(configurations):
    """Parse and interpolate `configurations` with dstack's models, without a server."""
    command, text = [get_bin_directory() / "python", "-c", _VALIDATE], json.dumps(configurations)
    completed = subprocess.run(command, input=text, capture_output=True, text=True)
    if completed.returncode:
        raise ValueError(completed.stderr)
    return json.loads(completed.stdout)


class DstackLab(hosts.Lab):
    token = _TOKEN

    def __enter__(self):
        super().__enter__()
        self.home = self._directory / hosts.HEAD / "home/root"
        self._server = None
        try:
            self._start_server()
            self._add_fleet()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if server := getattr(self, "_server", None):
            server.kill()
            server.wait()
        super().__exit__()

    def wrap_command(self, *command):
        """Wrap `command` to use the head node's network and home, and this machine's programs."""
        # A recent update-check timestamp stops the CLI from sending its client id.
        write(self.home / ".cache/.dstack/cli/last_check", "")
        network = ["nsenter", f"--target={self._inits[hosts.HEAD].pid}", "--net"]
        files = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            _MOUNT_HEAD_FILES,
            self._directory / hosts.HEAD / "etc",
        ]
        variables = {
            "HOME": self.home,
            "PATH": f"{SYSTEM_PATH}:{get_bin_directory()}",
            **_OFFLINE_ENVIRONMENT,
        }
        clean = ["env", "-i", "LANG=C.UTF-8", *(f"{k}={v}" for k, v in variables.items())]
        return [*network, *files, *clean, *command]

    def run(self, *command, text=None):
        return subprocess.run(
            self.wrap_command(*command),
            cwd=self.shared,
            input=text or "",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    def call_api(self, path, **body):
        """Call the server's HTTP API, which is faster than starting the CLI."""
        time.sleep(_PAUSE_SECONDS)
        headers = ["-H", f"Authorization: Bearer {_TOKEN}", "-H", "Content-Type: application/json"]
        completed = self.run("curl", "-fsS", *headers, "-d", json.dumps(body), f"{_URL}/api/{path}")
        assert completed.returncode == 0, completed.stdout
        return json.loads(completed.stdout)

    def list_tasks(self):
        """Return the server's runs, newest first."""
        return self.call_api("runs/list")

    def list_fleets(self):
        return {fleet["name"]: fleet for fleet in self.call_api("project/main/fleets/list")}

    def wait_until_idle(self):
        def list_statuses():
            return [instance["status"] for instance in self.list_fleets()[FLEET]["instances"]]

        wait_until(lambda: set(list_statuses()) == {"idle"}, "the fleet to be idle", 240)

    def _start_server(self):
        project = {"name": "main", "url": _URL, "token": _TOKEN, "default": True}
        write(self.home / ".dstack/config.yml", yaml.safe_dump({"projects": [project]}))
        shim = shutil.copy(hosts.HERE / "dstack_shim.py", self.shared)
        # Environment variables, because the server reads its settings before it parses options.
        settings = [f"DSTACK_SERVER_ADMIN_TOKEN={_TOKEN}", "DSTACK_DO_NOT_UPDATE_DEFAULT_PROJECT=1"]
        server = self.wrap_command(
            *("env", f"DSTACK_SHIM_DOWNLOAD_URL=file://{shim}", *settings),
            *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *(
                get_bin_directory() / "python",
                "-c",
                _FAST_POLLING_SERVER,
                "server",
                "--host=127.0.0.1",
            ),
        )
        with (self.shared / "server.log").open("w") as log:
            self._server = subprocess.Popen(
                server, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_until(self._is_server_up, "dstack's server", 240)

    def _is_server_up(self):
        assert self._server.poll() is None, (self.shared / "server.log").read_text()[-2000:]
        time.sleep(_PAUSE_SECONDS)
        return self.run("curl", "-fs", f"{_URL}/healthcheck").returncode == 0

    def _add_fleet(self):
        systemctl = write(self.shared / "systemctl", _SYSTEMCTL, 0o755)
        for node in self.nodes:
            # The server writes to both directories, which must not be this machine's.
            self.run_shell(node, "mount -t tmpfs root /root && mount -t tmpfs bin /usr/local/bin")
            self.run_shell(node, f"cp {systemctl} /usr/local/bin && mkdir -p /etc/systemd/system")
        addresses = [self.addresses[node] for node in self.nodes]
        login = {"user": "root", "identity_file": str(self.key), "hosts": addresses}
        fleet = {"type": "fleet", "name": FLEET, "placement": "cluster", "ssh_config": login}
        completed = self.run("dstack", "apply", "-ydf", "-", text=yaml.safe_dump(fleet))
        assert completed.returncode == 0, completed.stdout
        self.wait_until_idle()
