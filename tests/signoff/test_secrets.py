import json
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.core.requests import CollectiveRequest, CommandRequest
from pytest_fabric.core.secrets import REDACTED, Redactor
from tests.running import CHECKOUT
from tests.signoff.conftest import list_outcomes, make_waiver, read_files

S = "Zq7hunter2xK"
SHOWN = [
    f"HF_TOKEN={S} mpirun",
    f"export AWS_SECRET_ACCESS_KEY='{S} and {S}b'",
    f'-x DB_PASSWORD="{S}"',
    f"PASSPHRASE=correct horse {S}\nHOME=/root",
    f"MYSQL_PWD=a,b;{S}&c",
    f"aws_secret_access_key = {S}",
    f"LICENSE_KEY={S}",
    f"  client-key-data: {S}\n",
    f'{{"env": ["A=1", "WANDB_API_KEY={S}", "TOKEN=", "B=2"], "accessToken": "{S}\\"x"}}',
    f'{{"name": "NGC_TOKEN", "value": "{S}"}}',
    json.dumps(f'TOKEN="a {S}"'),
    f"https://user:p@{S}@host/repo.git",
    f"https://{S}{S}@host/repo.git",
    f"https://host/file?sv=1&sig={S}",
    f"https://host/file?access_token={S}&x=1",
    f"curl -H 'Authorization: Bearer {S}'",
    f"curl -s -u admin:{S} host",
    f"ipmitool -H bmc -U admin -P {S} sdr",
    f"login --password {S} --user me",
    f"cloning with ghp_{S}{S}",
    f"TOKEN={S}\nerror: {S} was refused",
    f"-----BEGIN OPENSSH PRIVATE KEY-----\n{S}\n-----END OPENSSH PRIVATE KEY-----\n",
    f"-----BEGIN RSA PRIVATE KEY-----\n{S * 5}\n{S * 2}",
]


@pytest.mark.parametrize("text", SHOWN)
def test_what_shows_itself_as_a_secret_is_blanked(text):
    redacted = Redactor()(text)
    assert S not in redacted
    assert Redactor()(redacted) == redacted
    assert Redactor().can_change(json.dumps({"stdout": text}))
    if text.startswith(("{", '"')):
        json.loads(redacted)


@pytest.mark.parametrize(
    "text",
    [
        "TOKENIZERS_PARALLELISM=false NCCL_IB_PKEY=0x8001 SM_Key=0x1 max_tokens=4096 PWD=/root",
        "PasswordAuthentication no\npasswd: files systemd\nautomountServiceAccountToken: true",
        "sudo: a password is required; Permission denied (publickey,password).",
        "pull_secrets: regcred",
        "cat: /etc/token: Permission denied",
        "ssh://git@host:22/repo https://host:8080/a@b iommu.passthrough=1",
        '{"token": null, "secret": {"a": 1}, "password": 12345678, "status": "Pass"}',
    ],
)
def test_other_text_stays(text):
    assert Redactor()(text) == text


def test_real_captures_lose_nothing():
    files = [path for path in (CHECKOUT / "tests/data").rglob("*") if path.is_file()]
    assert files
    for text in (path.read_text(errors="replace") for path in files):
        assert Redactor()(text) == text


def test_a_short_secret_is_not_found_inside_other_words():
    assert Redactor(["165000"])("serial 1650000000100, pin 165000") == (
        "serial 1650000000100, pin [redacted]"
    )


PIECES = st.sampled_from(
    [*("TOKEN", "PASSWORD", "=", ": ", '"', "'", "\\", "\n", " ", "://", "@", ",", "é", S, "a1")]
)
TEXTS = st.lists(PIECES, max_size=10).map("".join)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(TEXTS, max_size=3))
def test_data_keeps_its_shape_and_a_replay_sees_what_the_run_saw(texts):
    redact = Redactor([S, 'true, "'])
    once = redact.redact_json({"lines": texts, "status": 0, "ok": True})
    assert (len(once["lines"]), once["status"], once["ok"]) == (len(texts), 0, True)
    assert S not in json.dumps(once)
    assert redact.redact_json(once) == once


SITE_CHECK = f"""
def test_env(node):
    one, two = (node.run(f"fetch https://host/?token={{t}}").stdout for t in ("{S}1", "{S}2"))
    assert one != two

def test_leak(node):
    assert "x" == node.run("env").stdout, "with PASSWORD={S}3"
"""


def test_no_file_of_a_run_holds_a_secret_and_it_replays_without_them(site, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", f'{S}4"<&')
    monkeypatch.setenv("PROXY", f"http://me:{S}5@proxy:3128")
    monkeypatch.setenv("ODD_PASSWORD", "failed")  # A word of every report.
    site.write_target(
        description="by ${MY_TOKEN} and ${ODD_PASSWORD}",
        nccl={"env": {"A": "${MY_TOKEN}", "HTTPS_PROXY": "${PROXY}", "PIN_SECRET": "q9z"}},
        waivers=[make_waiver("gpu.count", reason=f"https://tickets/1?token={S}6")],
        skip={"host.clock": "${MY_TOKEN}"},
    )
    (tmp_path / "test_leaks.py").write_text(SITE_CHECK)
    noise = "\n".join([*SHOWN, f'bare {S}4"<& and {S}5'])

    def inject_secrets(request, response):
        if isinstance(request, CommandRequest):
            return {"status": 0, "stdout": f"{len(site.requests)}\n{noise}"}
        if isinstance(request, CollectiveRequest):
            runs = [{**run, "log": f"{noise}\n{run['log']}"} for run in response["runs"]]
            return {**response, "runs": runs, "env": dict(request.env)}
        return response

    site.mutate_response = inject_secrets
    run = site.run(tmp_path / "test_leaks.py")
    assert {check for check, _ in run.get_results("failed")} == {"leaks.leak"}, run.output
    assert run.get_results("passed").keys() >= {("nccl.ring", None), ("leaks.env", "gpu01")}
    assert S not in run.output
    for name, data in read_files(run.directory).items():
        assert S.encode() not in data, name
        assert b"q9z" not in data, name
    ElementTree.parse(run.directory / "junit.xml")
    assert list_outcomes(site.replay(run, tmp_path / "test_leaks.py")) == list_outcomes(run)
    for name in ("MY_TOKEN", "PROXY", "ODD_PASSWORD"):
        monkeypatch.delenv(name)
    vendor_run = site.replay(run, tmp_path / "test_leaks.py", target=run.directory / "target.yaml")
    assert list_outcomes(vendor_run) == list_outcomes(run), vendor_run.output
    assert "a different target" not in vendor_run.output


def test_a_secret_that_is_a_common_word_is_named_as_a_cause(site, monkeypatch):
    monkeypatch.setenv("BMC_PASSWORD", "nvidia")
    site.write_target(
        nodes="gpu[01-02]", acceptance={"level": "quick"}, description="${BMC_PASSWORD}"
    )
    run = site.run()
    assert (run.verdict, "is a common word" in run.output) == ("incomplete", True)


@pytest.mark.parametrize(
    "text", ["{name: HF_TOKEN, value: hunter22}", "- name: HF_TOKEN\n  value: 'hunter22'\n"]
)
def test_a_pods_variable_is_blanked(text):
    assert Redactor()(text) == text.replace("hunter22", REDACTED)
