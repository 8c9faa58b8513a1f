import pytest
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.config.hostfile import read_hostfile
from pytest_fabric.config.nodes import MAX_NODES, parse_host_expressions
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.hostlist import expand, fold
from pytest_fabric.core.hosts import Host
from tests.corpus import list_captures

seeded = settings(derandomize=True, deadline=None, max_examples=150)


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("b, a  c\nd", "b a c d"),
        ("gpu[09-11]", "gpu09 gpu10 gpu11"),
        ("gpu[098-100]", "gpu098 gpu099 gpu100"),
        ("mlx5_[5, 0-1]:1", "mlx5_5:1 mlx5_0:1 mlx5_1:1"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("gpu[1-5/2]", "gpu1 gpu3 gpu5"),
        ("gpu[1-4]!gpu[2-3]", "gpu1 gpu4"),
        ("[::1]:[2201-2202]", "[::1]:2201 [::1]:2202"),
        ("fe80::1%eth0 @group a^b a&b *", "fe80::1%eth0 @group a^b a&b *"),
    ],
)
def test_expand(expression, names):
    assert expand(expression, 100) == names.split()


def test_first_number_sets_the_minimum_width_as_in_slurm():
    names = expand("gpu[01-100]", 100)
    assert (names[0], names[-2], names[-1], len(names)) == ("gpu01", "gpu99", "gpu100", 100)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("gpu[1-999999999]", "more than 100"),
        ("a[1-99]b[1-99]c[1-99]d[1-99]e[1-99]", "more than 100"),
        ("a[1-60],b[1-60]", "more than 100"),
        ("gpu[1-3,2]", "gpu2 is listed twice"),
        ("gpu[1-3] gpu3", "gpu3 is listed twice"),
        ("gpu[3-1]", "backwards"),
        ("gpu[1-003]", "padded differently"),
        ("gpu[01:16]", "not a range"),
        ("gpu[]", "not a range"),
        ("gpu[1-3", "brackets"),
        ("gpu[1-3]!gpu7", "does not contain"),
        ("!gpu7", "between two names"),
    ],
)
def test_expand_rejects_invalid_ranges(expression, message):
    with pytest.raises(InputError, match=message):
        expand(expression, 100)


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        ([], ""),
        (["gpu09", "gpu03", "gpu04", "gpu03"], "gpu[03-04,09]"),
        (["r1n1", "r1n2", "r2n1", "r2n2"], "r[1-2]n[1-2]"),
        (["mlx5_3:1", "mlx5_4:1"], "mlx5_[3-4]:1"),
        (["host:2222", "host:2223"], "host:[2222-2223]"),
        (["10.0.10.1", "10.0.9.2"], "10.0.9.2,10.0.10.1"),
        (["0000:2a:00.0", "0000:1a:00.0"], "0000:1a:00.0,0000:2a:00.0"),
        (["[::1]:22", "fe80::1%eth0", "GPU 0"], "[::1]:22,GPU 0,fe80::1%eth0"),
    ],
)
def test_fold(names, folded):
    assert fold(names) == folded


def test_many_names_fold_to_one_range():
    assert fold(expand("r[01-64]n[01-64]", 4096)) == "r[01-64]n[01-64]"


numbers = st.builds(str.zfill, st.integers(0, 120).map(str), st.integers(1, 3))
shapes = st.sampled_from(["gpu{}", "n-{}-{}", "10.0.{}.{}", "mlx5_{}:{}", "{}a", "fd00::{}:{}"])


@seeded
@given(st.sets(st.builds(str.format, shapes, numbers, numbers), max_size=40))
def test_fold_and_expand_round_trip(names):
    assert sorted(expand(fold(names), 100)) == sorted(names)


@seeded
@given(st.sets(st.builds("r{}n{}".format, st.integers(1, 3), numbers), min_size=1, max_size=30))
def test_clustershell_reads_what_fold_writes(names):
    assert set(NodeSet(fold(names), resolver=RESOLVER_NOGROUP)) == names


@seeded
@given(st.text() | st.text("0123456789a:[]"))
def test_single_name_is_not_folded(name):
    assert fold([name]) == name


@pytest.mark.parametrize(
    "host",
    [
        Host("gpu01", "gpu01"),
        Host("GPU-1.example.com:2222", "GPU-1.example.com", 2222),
        Host("10.0.0.1", "10.0.0.1", None, "ubuntu"),
        Host("gpu01", "gpu01", None, "ann@example.com"),
        Host("fd00::1:22", "fd00::1:22"),
        Host("fe80::1%eth0", "fe80::1%eth0"),
        Host("[::1]", "::1"),
        Host("[::1]:2222", "::1", 2222, "root"),
    ],
)
def test_one_host(host):
    assert parse_host_expressions([f"{host.user}@{host.name}" if host.user else host.name]) == (
        host,
    )


def test_ranges_of_hosts_and_of_ports_keep_their_order():
    hosts = parse_host_expressions(["gpu[1-2]:2222", "127.0.0.1:[2201-2202]"])
    assert [(host.address, host.port) for host in hosts] == [
        ("gpu1", 2222),
        ("gpu2", 2222),
        ("127.0.0.1", 2201),
        ("127.0.0.1", 2202),
    ]


@pytest.mark.parametrize(
    ("expressions", "message"),
    [
        ([], "empty"),
        (["gpu1", " "], "names no node"),
        (["gpu1", "my host"], "contains a space"),
        (["gpu 01"], "not a host name"),
        (["-oProxyCommand=x"], "not a host name"),
        (["$(id)"], "not a host name"),
        (["a'b"], "not a host name"),
        (["fe80::1%$(id)"], "not a"),
        (["-l@gpu1"], "not a user name"),
        (["10.0.0.[08-10]"], "not an IP address"),
        (["gpu1:0"], "not a port"),
        (["gpu1:"], "not a port"),
        (["gpu1", "GPU1"], "listed twice"),
        (["a@gpu1", "b@gpu1"], "listed twice"),
        (["gpu1", "gpu1:22"], "are both"),
        (["::1", "[0::1]:22"], "are both"),
        ([f"a[1-{MAX_NODES}]", "b"], "the limit"),
    ],
)
def test_bad_lists(expressions, message):
    with pytest.raises(InputError, match=message):
        parse_host_expressions(expressions)


@seeded
@given(st.text("ab1:[]-,@!% $'\n/."))
def test_any_text_gives_safe_hosts_or_raises_input_error(text):
    try:
        hosts = parse_host_expressions([text])
    except InputError:
        return
    tokens = [token for host in hosts for token in (host.name, host.address, host.user or "u")]
    assert tokens
    assert not any(token.startswith("-") or set(token) & set(" $'\n/!,") for token in tokens)


def parse_hostfile_text(tmp_path, text):
    path = tmp_path / "hosts"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_hostfile(path)


@pytest.mark.parametrize(
    "text",
    [
        "b slots=8\na slots=8 max-slots=8\n",
        "\ufeff# rack 1\r\n\r\n  b\tSLOTS = 8 # new\r\na // old",
        "b\nb\nB\na\na\n",
        "b:8\na:8 ifhn=a-ib\n",
        "\x1b[32mb\x1b[0m\na\n",
    ],
)
def test_hostfile_syntax_variants(tmp_path, text):
    assert parse_hostfile_text(tmp_path, text) == (Host("b", "b"), Host("a", "a"))


def test_ports_and_users_in_a_hostfile(tmp_path):
    text = "a port=2201 username=ann\nbob@a:2202\na:222 slots=8\n::1 port=22\n"
    assert parse_hostfile_text(tmp_path, text) == (
        Host("a:2201", "a", 2201, "ann"),
        Host("a:2202", "a", 2202, "bob"),
        Host("a:222", "a", 222),
        Host("[::1]:22", "::1", 22),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "hosts lists no hosts"),
        ("a\nb:64\n", "hosts:2: .*port or a number of processes"),
        ("a b\n", "hosts:1: .*one host a line"),
        ("a prot=22\n", "hosts:1: .*Did you mean 'port'"),
        ("a slots=8,b\n", "hosts:1: .*number of slots"),
        ("a:2201 port=2202\n", "hosts:1: .*port already"),
        ("a slots=8\na slots=8\n", "hosts:2: a is listed twice, with its slots"),
        ("a\nb\nB\nd\n", "hosts:3: B is listed twice, and others only once"),
        ("x@a\ny@a\n", "hosts:2: .*different users"),
        ("a\n\n-oX slots=1\n", "hosts:3: .*not a host name"),
        ("a\n".encode("utf-16"), "hosts:1: not UTF-8"),
        pytest.param("a\n" * (3 << 20), "larger than the limit", id="huge"),
    ],
)
def test_bad_hostfiles(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_hostfile_text(tmp_path, text)


def test_missing_hostfile(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_hostfile(tmp_path / "absent")


@pytest.mark.parametrize(("path", "expect"), list_captures("inventory", "hostfile-*"))
def test_real_hostfiles(path, expect):
    names = [host.name for host in read_hostfile(path)]
    assert len(names) == len(expect["slots"])
    assert names == expect.get("hosts", names)
