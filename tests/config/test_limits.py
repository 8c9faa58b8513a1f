"""Input that exceeds a limit is rejected, in a process with memory and CPU time limits."""

import os
import subprocess
import sys

import pytest

from tests.running import build_environment

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
WAIVER = "- {check: gpu.count, nodes: 'a[1-16000]', reason: x, until: 2027-01-01}\n"
EXCLUSIONS = [f"a{n}-[1-16000]!a{n}-[2-16000]" for n in range(16000)]
INVENTORY, HOSTFILE = "nodes: {inventory: FILE}", "nodes: {hostfile: FILE}"
# Each case is a target, the content of the file that it names, and the expected error.
CASES = {
    "range": ("nodes: gpu[1-999999999]", "", "more than 16384 names"),
    "nested ranges": ("nodes: a[1-999]b[1-999]c[1-999]", "", "more than 16384 names"),
    "long names": (f"nodes: {'a' * 200_000}[1-16000]", "", "longer than 1024 characters"),
    "exclusions": ("nodes: " + "a[1-16000]!a[2-16000]," * 9000, "", "more than 16384 names"),
    "a list of exclusions": (f"nodes: {EXCLUSIONS}", "", "more than 131072 entries"),
    "nodes in groups": (
        "nodes: a[1-16000]\ngroups: {b: {nodes: 'b[1-999]'}}",
        "",
        "more than 16384 nodes",
    ),
    "groups": ("groups:\n" + "".join(f"  g{n}: {{}}\n" for n in range(257)), "", "256 groups"),
    "tests": ("nccl:\n  tests:\n" + "  - {}\n" * 257, "", "more than 256 entries"),
    "waivers": ("waivers:\n" + WAIVER * 500, "", "more than 131072 entries"),
    "aliases": (BOMB, "", "aliases (*name) are not supported"),
    "nesting": ("a: " + "[" * 100_000, "", "limit of 20 levels"),
    "values": ("a:\n" + "-\n" * 100_000, "", "more than 100000 keys and values"),
    "size": ("#" * (1 << 20) + "\n", "", "limit of 1 MiB"),
    "extends": ("extends: layer1", "", "more than 16 targets"),
    "endless parent": ("extends: /dev/zero", "", "a pipe or a device"),
    "endless hostfile": ("nodes: {hostfile: /dev/zero}", "", "a pipe or a device"),
    "blocking hostfile": ("nodes: {hostfile: fifo}", "", "a pipe or a device"),
    "hostfile ranges": (HOSTFILE, "a[1-16000]\n" * 9000, "more than 131072 entries"),
    "inventory range": (INVENTORY, "gpu[1:999999999]", "more than 16384 hosts"),
    "inventory names": (INVENTORY, f"{'a' * 9000}[1:16000]", "longer than 1024 characters"),
    "inventory line": (INVENTORY, "a" * 3_000_000, "more than 65536 characters"),
    "inventory aliases": (INVENTORY, BOMB, "more than 1000000 values"),
    "inventory nesting": (INVENTORY, "g: " + "[" * 100, "64 levels"),
    "mig-parted aliases": ("expect: {gpus: {count: 8}, mig: {file: FILE}}", BOMB, "aliases"),
}
SHOW_SCRIPT = """
import resource, sys
from pytest_fabric.cli.main import main
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (150, 150))
for target in sys.argv[1:]:
    print(main(["show", target]), flush=True)
"""


@pytest.fixture(scope="module")
def show_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    os.mkfifo(directory / "fifo")
    for n in range(1, 20):
        (directory / f"layer{n}.yaml").write_text(f"extends: layer{n + 1}")
    for name, (target, file_text, _) in CASES.items():
        (directory / f"{name}.yaml").write_text(target.replace("FILE", name))
        (directory / name).write_text(file_text)
    completed = subprocess.run(
        [sys.executable, "-c", SHOW_SCRIPT, *(f"{name}.yaml" for name in CASES)],
        cwd=directory,
        env=build_environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    results = zip(completed.stdout.splitlines(), completed.stderr.splitlines(), strict=True)
    return dict(zip(CASES, results, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_rejected(show_results, name):
    status, message = show_results[name]
    assert status == "4"
    assert CASES[name][2] in message
