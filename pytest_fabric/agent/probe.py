"""Reads the sections of a probe concurrently. A section that hangs keeps its partial result."""

import json
import threading
import time
from typing import Any, Callable, Dict, Optional

from pytest_fabric.agent import files, host, nvml, pci, rdma
from pytest_fabric.agent.commands import capture_script
from pytest_fabric.agent.protocol import Message, describe_error
from pytest_fabric.agent.subprocess_worker import resolve_function
from pytest_fabric.agent.sudo import SudoAgent

_MARGIN_SECONDS = 5  # This lets readers that enforce their own timeout respond first.
_TIMEOUT_HINT = "Look for a hung mount or device. On a slow node, raise access.probe_timeout."


def _read_commands(result: Message, spec: Message) -> None:
    def run_script(name: str) -> None:
        result[name] = capture_script(spec["scripts"][name], spec["timeout"])

    threads = [
        threading.Thread(target=run_script, args=(name,), daemon=True) for name in spec["scripts"]
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


READERS: Dict[str, Callable[[Message, Message], None]] = {
    "acs": pci.read_acs,
    "commands": _read_commands,
    "files": files.read_files,
    "folders": files.read_directories,
    "host": host.read_host,
    "kernel": host.read_kernel_log,
    "mount": host.read_mount,
    "network": host.read_network,
    "pci": pci.read_devices,
    "processes": host.read_processes,
    "rdma": rdma.read_devices,
}


def _resolve_reader(kind: str) -> Callable[[Message, Message], None]:
    """Return the reader; a `kind` such as "cabling.discover" imports its module on demand."""
    return READERS.get(kind) or resolve_function(kind)


def read_sections(sections: Message, timeout: float, sudo: Optional[SudoAgent]) -> Message:
    """Return {"found": readings} for each section, with an "error" if it is incomplete."""
    started = time.monotonic()
    specs = {name: {"timeout": timeout, **spec} for name, spec in sections.items()}
    response: Dict[str, Any] = {name: {"found": {}} for name in specs}
    # These fork, which is safe only before the threads below start.
    forked = {
        name: nvml.fork_reader(spec) for name, spec in specs.items() if spec["read"] == "nvml"
    }

    def read(name: str) -> None:
        if name in forked:
            response[name] = nvml.collect_reader(forked[name])
        else:
            _read_section(response[name], specs[name], sudo)

    threads = {name: threading.Thread(target=read, args=(name,), daemon=True) for name in specs}
    for thread in threads.values():
        thread.start()
    for name, thread in threads.items():
        seconds = specs[name]["timeout"]
        margin = _MARGIN_SECONDS * (2 if sudo else 1)
        thread.join(max(0, started + seconds + margin - time.monotonic()))
        if thread.is_alive():
            partial_result = json.loads(json.dumps(response[name]["found"]))
            message = f"timed out after {seconds:g} s"
            response[name] = {"found": partial_result, "error": message, "next": _TIMEOUT_HINT}
    return response


def _read_section(section: Message, spec: Message, sudo: Optional[SudoAgent]) -> None:
    try:
        if sudo and spec.get("root"):
            raise PermissionError
        _resolve_reader(spec["read"])(section["found"], spec)
    except PermissionError:
        section.update(_read_as_root(spec, sudo) if sudo else {"error": "EACCES"})
    except OSError as error:
        section.update(files.describe_os_error(error))
    except Exception as error:
        section.update(describe_error(error))


def _read_as_root(spec: Message, sudo: SudoAgent) -> Message:
    response = sudo.execute({"do": "probe", "sections": {"only": spec}, "timeout": spec["timeout"]})
    return dict(response.get("only", response))
