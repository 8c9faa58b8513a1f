"""`inspect` on files with terminal or mail formatting, and on files that exceed its limits."""

import gzip
import json
import re
import resource
import subprocess
import sys

import pytest

from pytest_fabric.cli.input_file import MAX_DOCUMENT_BYTES, MAX_LINE_CHARACTERS, MAX_LOG_BYTES
from tests.running import CHECKOUT
from tests.workloads.perftest.test_inspect import render_output

XID = "[Fri Jan  1 10:00:09 2027] NVRM: Xid (PCI:0000:0a:00): 48, a double bit error\n"
BENIGN_LINE = "[Fri Jan  1 10:00:00 2027] eth0: renamed from tmp0\n"
RESULTS = [{"name": "memory", "results": [{"gpu_id": "0", "status": "Fail"}]}]
SAMPLES = {
    "nccl": (CHECKOUT / "tests/data/h100/debug-socket.log").read_text(),
    "kernel": BENIGN_LINE + XID,
    "dcgm": json.dumps({"DCGM Diagnostic": {"test_categories": [{"tests": RESULTS}]}}, indent=1),
    "perftest": render_output(),
}
TOPOLOGY = """<system version="2"><cpu numaid="0"><pci busid="0021:00:00.0" class="0x120000">
<gpu dev="0" gcn="gfx942"/></pci></cpu></system>"""


def make_line_formatter(template):
    return lambda text: "".join(f"{template.format(line)}\n" for line in text.splitlines())


TEXT_TRANSFORMS = {
    "from Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "in colour": make_line_formatter("\x1b[32m{}\x1b(B\x1b[m"),
    "through grep": lambda text: re.sub(
        "Xid|NCCL|Fail|BW", "\x1b[01;31m\x1b[K\\g<0>\x1b[m\x1b[K", text
    ),
    "from kubectl": make_line_formatter("2027-01-01T10:00:00.123456789Z {}"),
    "from CI": make_line_formatter("[2027-01-01 10:00:00] {}"),
    "through ts": make_line_formatter("Jan 01 10:00:00 {}"),
    "quoted in a mail": make_line_formatter("> {}"),
    "with blank rows": make_line_formatter("{}\n"),
    "with prompts": lambda text: f"root@gpu01:~# ./run.sh\n{text}\nroot@gpu01:~# ",
}


@pytest.fixture
def inspect(cli, tmp_path):
    def run(kind, content, *options):
        (tmp_path / "input").write_bytes(content.encode() if isinstance(content, str) else content)
        result = cli("inspect", kind, "input", "--json", *options)
        data = json.loads(result.output)
        findings = [(f["severity"], f["problem"], f["device"]) for f in data["findings"]]
        return result.status, findings, data.get("runs"), data.get("networks")

    return run


@pytest.mark.parametrize("kind", SAMPLES)
def test_decorated_file_parses_like_the_clean_file(inspect, kind):
    clean = inspect(kind, SAMPLES[kind])
    assert "unknown" not in str(clean[1])
    for name, transform in TEXT_TRANSFORMS.items():
        assert inspect(kind, transform(SAMPLES[kind])) == clean, name


@pytest.mark.parametrize(
    "before", ["\0" * 5000, BENIGN_LINE.strip() * 99], ids=["zeros", "one line"]
)
def test_an_xid_far_into_a_line_is_found(inspect, before):
    assert inspect("kernel", BENIGN_LINE + before + XID) == inspect("kernel", XID)


@pytest.mark.parametrize("kind", [*SAMPLES, "topology"])
def test_non_utf_8_file_gets_an_encoding_hint(cli, tmp_path, kind):
    text = SAMPLES.get(kind, TOPOLOGY)
    for content in (text.encode("utf-16"), gzip.compress(text.encode(), mtime=0)):
        (tmp_path / "input").write_bytes(content)
        result = cli("inspect", kind, "input")
        assert result.status == 1
        assert "unpack a compressed one, and save a UTF-16 one" in " ".join(result.output.split())


def test_rccl_topology_is_parsed_but_fails_against_a_target(inspect):
    assert [severity for severity, *_ in inspect("topology", TOPOLOGY)[1]] == ["warning"]
    status, findings, *_ = inspect("topology", TOPOLOGY, "--target=crusoe-a100")
    assert (status, findings[0][0]) == (1, "failed")
    assert "RCCL" in findings[0][1]


def run_with_memory_limit(*arguments, piped=""):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    program = "import sys; from pytest_fabric.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "inspect", *map(str, arguments)]
    completed = subprocess.run(
        command, input=piped, capture_output=True, text=True, timeout=120, preexec_fn=limit_memory
    )
    return completed.returncode, " ".join((completed.stdout + completed.stderr).split())


def test_standard_input_is_read():
    status, output = run_with_memory_limit("nccl", "-", piped=SAMPLES["nccl"])
    assert (status, "standard input passed" in output) == (0, True), output


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        ("nccl", MAX_LOG_BYTES + 1, "larger than the limit of 1024 MiB"),
        ("dcgm", MAX_DOCUMENT_BYTES + 1, "larger than the limit of 4 MiB"),
        ("kernel", MAX_LINE_CHARACTERS + 1, "input:1: longer than the limit"),
    ],
)
def test_a_file_past_a_limit_is_rejected(cli, tmp_path, kind, size, message):
    with (tmp_path / "input").open("wb") as file:
        file.truncate(size)
    result = cli("inspect", kind, "input")
    assert (result.status, message in result.output) == (4, True), result.output


def test_an_endless_device_is_rejected():
    assert run_with_memory_limit("dcgm", "/dev/zero") == (
        4,
        "ERROR: zero is larger than the limit of 4 MiB",
    )


def test_entities_and_deep_nesting_are_rejected(inspect):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    for kind, text in (
        ("topology", f'<!DOCTYPE system [<!ENTITY e0 "x">{entities}]><system version="&e12;"/>'),
        ("topology", "<a>" * 100_000),
        ("dcgm", '{"a":' * 100_000),
    ):
        assert inspect(kind, text)[0] == 1
