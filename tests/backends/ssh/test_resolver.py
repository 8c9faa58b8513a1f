import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_fabric.backends.ssh.host_config import parse_options
from pytest_fabric.backends.ssh.resolver import SshConfigResolver
from pytest_fabric.config.schema import AccessConfig
from pytest_fabric.core.hosts import Host
from pytest_fabric.rpc.transport import UnreachableError
from tests.lab.common import describe_missing_programs, write

pytestmark = pytest.mark.skipif(bool(describe_missing_programs("ssh")), reason="needs ssh")


def create_resolver(directory, text, **settings):
    return SshConfigResolver(AccessConfig(ssh_config=write(directory / "config", text), **settings))


def test_node_overrides_target_overrides_ssh_config(tmp_path):
    def resolve_user_and_port(host, **settings):
        host_config = create_resolver(tmp_path, "User c\nPort 3\n", **settings).resolve(host)
        return host_config.user, host_config.port

    assert resolve_user_and_port(Host("n", "n", 1, "a"), user="b", port=2) == ("a", 1)
    assert resolve_user_and_port(Host("n", "n"), user="b", port=2) == ("b", 2)
    assert resolve_user_and_port(Host("n", "n")) == ("c", 3)


def test_include_match_and_tokens(tmp_path):
    extra = write(tmp_path / "extra", "Match user ops\n HostName %h.lan\n IdentityFile /k/%r-%h\n")
    host_config = create_resolver(
        tmp_path, f"Include {extra}\nProxyJump none\n", user="ops"
    ).resolve(Host("n", "n"))
    assert (host_config.hostname, host_config.jump) == ("n.lan", None)
    assert list(map(str, host_config.credentials.identity_files)) == ["/k/ops-n.lan"]


def test_similar_hosts_share_one_ssh_invocation(tmp_path, monkeypatch):
    runs, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: runs.append(a) or run(*a, **k))
    resolver = create_resolver(
        tmp_path, "Host gpu1*\n User one\nHost other\n HostName x\nHost *\n User z"
    )
    host_configs = [resolver.resolve(Host("n", f"gpu{n}")) for n in range(1000)]
    assert [(host_config.hostname, host_config.user) for host_config in host_configs] == [
        (f"gpu{n}", "one" if str(n)[0] == "1" else "z") for n in range(1000)
    ]
    assert len(runs) == 3


LINES = [
    *("Host a*", "Host * !a2", "Host=b1 a1", 'Host "a2"', "HOST ?1", "Match host a1", "Match all"),
    *("Match final", "User x", "User y", "Port 7", "HostName a1", "HostName %h.lan"),
    "UserKnownHostsFile /k/%h",
]


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from(LINES), min_size=2, max_size=6))
def test_cached_options_match_ssh_for_each_host(tmp_path, lines):
    resolver = create_resolver(tmp_path, "\n".join([*lines, "Host *", "UserKnownHostsFile /k/all"]))
    for name in ("a1", "a2", "b1"):
        dump = subprocess.check_output(["ssh", "-TG", "-F", tmp_path / "config", name], text=True)
        host_config, expected = resolver.resolve(Host(name, name)), parse_options(dump)
        actual = (
            host_config.hostname,
            host_config.user,
            host_config.port,
            host_config.host_keys.user_files[0],
        )
        keywords = "hostname", "user", "port", "userknownhostsfile"
        assert list(map(str, actual)) == [expected[keyword][0] for keyword in keywords]


@pytest.mark.parametrize(
    ("text", "address", "jump", "reason"),
    [
        ("\nUsr me\n", "n", None, "config: line 2: Bad configuration option: usr"),
        ("ProxyJump a\nHost a\n Port 2\n", "n", None, "loop"),
        ("", "n", "a:b", r"'a:b' is not \[user@\]host\[:port\]"),
        ("", "n", "a:70000", "is not"),
        ("", "-oX", None, "contains invalid characters"),
        ("", "a;b", None, "contains invalid characters"),
    ],
)
def test_config_error_is_not_attributed_to_node(tmp_path, text, address, jump, reason):
    with pytest.raises(UnreachableError, match=reason) as raised:
        create_resolver(tmp_path, text, jump=jump).resolve(Host("n", address))
    assert not raised.value.is_node_fault


def test_without_ssh(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnreachableError, match="cannot run ssh"):
        create_resolver(tmp_path, "").resolve(Host("n", "n"))
