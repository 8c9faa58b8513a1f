"""Any password in a URL, and any usual abbreviation of a secret's name, is redacted."""

import json
import shlex
import string
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.core.secrets import REDACTED, Redactor, find_secrets, is_secret

SEEDED = settings(max_examples=500, derandomize=True, deadline=None)
SECRET = "Zq7hunter2xK"
USERS = st.sampled_from(["u", "", "me@corp.example", "CORP\\me"])
HOSTS = st.sampled_from(["proxy", "proxy:3128/", "git.example/a.git", "10.0.0.1", "[::1]:80"])
PASSWORDS = st.text(string.punctuation + "@@//::n1é ", max_size=12).map("Q{}Z".format)


@SEEDED
@given(USERS, PASSWORDS, HOSTS, st.sampled_from(["{}", "A=1\nHTTPS_PROXY={}\nMAIL=a@b\n"]))
def test_url_password_with_any_characters_is_redacted(user, password, host, template):
    text = template.format(f"http://{user}:{password}@{host}")
    expected = template.format(f"http://{user}:{REDACTED}@{host}")
    assert Redactor()(text) == expected
    assert Redactor()(expected) == expected
    assert password in find_secrets(text)


@SEEDED
@given(USERS, PASSWORDS.filter(lambda password: " " not in password), HOSTS)
def test_url_password_is_redacted_in_json_and_commands(user, password, host):
    url = f"http://{user}:{password}@{host}"
    document = json.loads(Redactor()(json.dumps({"url": url, "mail": "a@b"})))
    assert document == {"url": f"http://{user}:{REDACTED}@{host}", "mail": "a@b"}
    command = Redactor([password])(shlex.join(["git", "clone", url, "a@b"]))
    assert "Q" not in command
    assert "Z" not in command
    assert command.endswith(" a@b")


@pytest.mark.parametrize(
    "template",
    [
        "via {} failed",
        "http://a:80,{}",
        "pip install --proxy {} git@host",
    ],
)
@pytest.mark.parametrize("password", ["pa@ss/word", "1234/word", "12#3?4", "a://b", 'a"b\\c'])
def test_url_password_inside_a_line_is_redacted(template, password):
    text, expected = (template.format(f"ftp://u:{item}@proxy") for item in (password, REDACTED))
    assert Redactor()(text).endswith(expected.partition("80,")[2] or expected)


@SEEDED
@given(
    st.sampled_from(["DB_", "A_", "BMC_ADMIN_", "db_", "S3_"]),
    st.sampled_from(["PW", "PWD", "PASS", "PSW", "PSWD", "PASSWD", "PASSCODE", "PSK", "CREDS"]),
    st.sampled_from([str.upper, str.lower]),
    st.sampled_from(["{}={}", "x {}='{}' y", '{{"{}": "{}"}}', "{}: {}\n", "run --{} {} -v"]),
)
def test_abbreviated_name_is_redacted(prefix, abbreviation, convert_case, template):
    name = convert_case(prefix + abbreviation)
    text = template.format(name, SECRET)
    assert is_secret(name)
    assert Redactor()(text) == template.format(name, REDACTED)
    assert Redactor().can_change(json.dumps({"stdout": text}))
    assert Redactor().redact_json({name: SECRET}) == {name: REDACTED}


@pytest.mark.parametrize(
    "name",
    ["PW", "PASS", "SSHPASS", "PGPASS", "ROOTPW", "DBPWD", "dbPw", "dbPass", "DB_KEY", "CI_JWT"],
)
def test_other_spellings_of_names_are_redacted(name):
    assert Redactor()(f"env {name}={SECRET} true") == f"env {name}={REDACTED} true"


@pytest.mark.parametrize("option", ["--pw", "--db-pw", "--pass", "--db-pass", "--creds"])
def test_abbreviated_option_is_redacted(option):
    for separator in " =":
        assert SECRET not in Redactor()(f"login {option}{separator}{SECRET}")


@pytest.mark.parametrize(
    "text",
    [
        "PWD=/root OLDPWD=/tmp CACHE_BYPASS=always SM_KEY=0x1 P_KEY=0xffff GPU_PWR=700",
        "apptainer exec --pwd /work image.sif",
        "Result = PASS\nPASS: memtest\nfirst_pass=12.5 tests_pass: 12\ngpu-pw-01: accepted",
        "docker://registry:5000/nccl@sha256:0123abcd docker://ubuntu:24.04@sha256:0123abcd",
        "http://[::1]:8080/a@b https://host:8080/package@1.2.3",
        "GET http://host:8080/ failed for me@host",
        '{"url": "http://host:http", "mail": "a@b"}',
    ],
)
def test_evidence_is_unchanged(text):
    assert Redactor()(text) == text


@pytest.mark.parametrize("piece", ["://a:", "://a:@", "://a:1/@", "_pw", "a_pass ", "--pw-"])
def test_redaction_time_is_bounded_on_repetitive_text(piece):
    started = time.process_time()
    Redactor()(piece * 10_000)
    assert time.process_time() - started < 5
