"""A real OpenSM and a real ibnetdiscover on ibsim, which carries management packets only.

Debian packages: ibsim-utils infiniband-diags opensm.
"""

import contextlib
import secrets
import subprocess
import zlib
from dataclasses import dataclass

from tests.lab.common import SYSTEM_PATH, describe_missing_programs, find_program, wait_until, write


def get_skip_reason():
    """Return the reason why ibsim cannot run here, or None."""
    return describe_missing_programs("ibsim", "ibsim-run", "opensm", "ibnetdiscover", "iblinkinfo")


@dataclass(frozen=True)
class IbsimCable:
    near: str
    near_port: int
    far: str
    far_port: int
    speed: str = "4xHDR"  # ibsim does not support NDR.


def _render_topology(cables, guids):
    ports = {}
    for c in cables:
        ports.setdefault(c.near, []).append((c.near_port, c.far, c.far_port, c.speed))
        ports.setdefault(c.far, []).append((c.far_port, c.near, c.near_port, c.speed))
    text = ""
    for name, links in ports.items():
        is_adapter = name in guids
        if is_adapter:
            text += f'caguid=0x{guids[name]}\nHca 1 "{name}"\n'
        else:  # By default, ibsim would assign the same switch GUIDs in every subnet.
            text += f'switchguid=0x{zlib.crc32(name.encode()):x}00\nSwitch 36 "{name}"\n'
        for port, far, far_port, speed in links:
            local_lid = "lid 0 lmc 0 " * is_adapter
            text += f'[{port}] "{far}"[{far_port}] # {local_lid}"{far}" lid 0 {speed}\n'
        text += "\n"
    return text


class IbsimSubnet:
    """A subnet whose adapters are the keys of `guids`; `enter` is an nsenter command prefix."""

    def __init__(self, directory, cables, guids, enter=()):
        self._directory, self._enter = directory, list(enter)
        self._topology = write(directory / "fabric.net", _render_topology(cables, guids))
        self._attached_adapter = next(cable.near for cable in cables if cable.near in guids)
        self.socket = f"sim{secrets.token_hex(4)}"
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._simulator = self._start("ibsim", "-s", self._topology)
            wait_until(self._is_listening, "ibsim to listen")
            self._start("ibsim-run", find_program("opensm"), "-f", self._directory / "opensm.log")
            wait_until(self._is_up, "OpenSM to bring every link up")
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def send_console_command(self, command):
        """Send a command such as 'Unlink "leaf1"[2]', which ibsim applies asynchronously."""
        self._simulator.stdin.write(f"{command}\n".encode())
        self._simulator.stdin.flush()

    def run(self, *argv):
        return subprocess.run(
            [*self._enter, "ibsim-run", *argv],
            capture_output=True,
            text=True,
            timeout=120,
            **self._build_process_options(),
        )

    def _build_process_options(self):
        env = {
            "PATH": SYSTEM_PATH,
            "IBSIM_SOCKNAME": self.socket,
            "SIM_HOST": self._attached_adapter,
        }
        directories = dict.fromkeys(("OSM_CACHE_DIR", "OSM_TMP_DIR"), str(self._directory))
        return {"env": env | directories, "cwd": self._directory}

    def _start(self, *argv):
        process = subprocess.Popen(
            [*self._enter, *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **self._build_process_options(),
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._network = f"/proc/{process.pid}/net/unix"
        return process

    def _is_listening(self):
        assert self._simulator.poll() is None, "ibsim did not start"
        with open(self._network) as sockets:
            return f"@{self.socket}:ctl" in sockets.read()

    def _is_up(self):
        links = self.run("iblinkinfo").stdout
        return "Active" in links and "Initialize" not in links and "Armed" not in links
