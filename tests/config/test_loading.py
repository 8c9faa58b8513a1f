"""Equivalent spellings of a target load identically, and errors name the file and line."""

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.config.json_schema import build_json_schema
from pytest_fabric.config.resolved import render_target_yaml
from pytest_fabric.config.versions import VersionRange
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.paths import TARGETS
from pytest_fabric.runner.target_loading import open_target, select_nodes

SITE = """\
extends: crusoe-a100
nodes: gpu[01-16]
access: {user: ubuntu, key: keys/id}
expect:
  driver: 535.10
  hpcx: {version: ">=2.18"}
  topology: null
nccl:
  tests:
    - {collective: all_reduce, min_busbw: {2G: 170}}
acceptance: {min_nodes: 15}
skip: {pcie.acs: no root on this cluster}
waivers:
  - {check: driver.version, nodes: gpu07, reason: vendor ticket 4411, until: 2027-03-01}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "targets").mkdir()

    def load(text, name="site.yaml"):
        path = tmp_path / "targets" / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_target(path.stem)

    return load


def test_mappings_merge_the_rest_replaces_and_null_removes(load, tmp_path):
    target = load(SITE)
    group = target.get_group("gpu07")
    assert len(target.nodes) == 16
    assert group.expect.hpcx.path == "/opt/hpcx"
    assert group.expect.topology is None
    assert [test.min_busbw for test in group.nccl.tests] == [{2 << 30: 170}]
    assert target.settings.access.key == tmp_path / "targets/keys/id"
    assert group.expectations["driver"].source == "site.yaml:5"
    assert group.expectations["rdma.rate"].source.startswith("crusoe-a100.yaml:")


def test_version_is_not_parsed_as_a_number(load):
    driver = load(SITE).get_group("gpu01").expect.driver
    assert "535.10.02" in driver
    assert "535.1.02" not in driver
    assert "535.104.05" not in driver


@pytest.mark.parametrize(
    ("expected", "accepted", "rejected"),
    [
        (">=535.104", ["535.104.05", "535.183.01", "580.65"], ["535.54.03", "470.256", "", "N/A"]),
        (">=535,<570", ["550.54.15"], ["570.86.15"]),
        ("535", ["535.104.05"], ["5350.1", "53.5"]),
        ("535.104.5", ["535.104.05"], ["535.104.50"]),
        (">=5.15.0-1040", ["5.15.0-1045-azure", "6.8.0-31-generic"], ["5.15.0-91-generic"]),
        ("96.00.9f", ["96.00.9F.00.01"], ["96.00.99.00.01"]),
    ],
)
def test_version_ranges(expected, accepted, rejected):
    versions = VersionRange.parse(expected)
    assert [version for version in accepted + rejected if version in versions] == accepted


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n# ours\n\n{text}\n\n",
        lambda text: text.replace("2G: 170", "2GiB: 170 GB/s"),
        lambda text: text.replace("2G: 170", "2147483648: 1360 Gb/s"),
        lambda text: text.replace("all_reduce", "ALL_REDUCE"),
        lambda text: text.replace(" ", "\xa0").replace("01-16", "01\u201316\u200b"),
        lambda text: text.replace('">=2.18"', "\u201c\u22652.18\u201d"),
        lambda text: text.replace('">=2.18"', "2.18+").replace("2027-03-01", "1 March 2027"),
        lambda text: text.replace(": ", ":\t").replace("\n", "\t\n\t# note\n"),
        lambda text: "```yaml\n" + text.replace("nodes", "\x1b[36mnodes\x1b[0m") + "```\n",
    ],
)
def test_equivalent_syntax_loads_the_same_target(load, transform):
    assert load(transform(SITE), "other.yml").settings == load(SITE).settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expect:\n  drivr: 535", "site.yaml:3: expect.drivr: unknown key. Did you mean 'driver'?"),
        ("expect: {rdma: {Rate: 200}}", "Did you mean 'rate'?"),
        (
            "nccl:\n  tests:\n    - {min_busw: {2G: 1}}",
            "4: nccl.tests[0].min_busw: unknown key. Did",
        ),
        ("expect: {driver: 1}\nexpect: {cuda: 2}", "site.yaml:3: 'expect' is given twice"),
        ("expect:\n#  driver: 535", "site.yaml:2: expect: has no value"),
        ("expect:\n  driver: >=535", "Put the value in quotes"),
        ("expect:\n\tdriver: 535", "Use spaces, not tabs"),
        ("expect: {driver: '=>535'}", "is not a version"),
        ("expect: {gpus: {count: eight}}", "expect.gpus.count: must be a whole number"),
        ("expect: {gpus: {model: A100}}", "site.yaml:2: expect.gpus.model:"),
        ("expect: {rdma: {rate: 25 gb/s}}", "needs a clear unit"),
        ("expect: {rdma: {link: myrinet}}", "'myrinet' is not one of"),
        ("expect: {rdma: {max_errors: {link_down: 1}}}", "'link_down' is not one of 'link_downed'"),
        ("expect: {rdma: {devices: []}}", "must name at least one device"),
        ("expect: {mig: {7g.80gb: 2}}", "site.yaml:2: expect.mig:"),
        ("expect: {memory: 2048}", "give a unit"),
        ("nodes: []", "site.yaml:2: nodes:"),
        ("nodes: [a, b, a]", "site.yaml:2: nodes[2]: a is listed twice"),
        ("nodes: gpu[1-999999999]", "site.yaml:2: nodes:"),
        ("nodes: {hostfle: x}", "Did you mean 'hostfile'?"),
        ("nccl: {tests: [{min_busbw: {2G: 0}}]}", "not a number above zero"),
        ("nccl: {tests: [{min_busbw: {2G: .nan}}]}", "not a number above zero"),
        ("nccl: {tests: [{min_busbw: {2G: 1, 2GiB: 2}}]}", "given twice"),
        ("nccl: {tests: [{min_busbw: {3G: 170}}]}", "3G is not in the size sweep"),
        ("nccl: {tests: [{min_busbw: {4G: 170}}]}", "4G is not in the size sweep"),
        ("nccl: {tests: []}", "must not be empty"),
        ("nccl: {env: {NCCL_TOPO_FILE: /other.xml}}", "not the file that expect.topology names"),
        ("nccl: {env: {'A;B': 1}}", "not the name of a variable"),
        ("waivers: [{check: a, reason: b, until: 1.3.2027}]", "not a date such as"),
        ("groups: {a: {nodes: x}, b: {nodes: x}}", "x is in the group 'a' too"),
        ("groups:\n  a:\n    nodes: x\n    expect: {drivr: 1}", "site.yaml:5: expect.drivr"),
        ("access: {user: '${NOBODY_SET_THIS}'}", "NOBODY_SET_THIS is not set"),
        ("nodes:\n- a\n- b\n- A", "site.yaml:5: nodes[2]: A is listed twice"),
        ("nodes: [::1]:22", "Put the value in quotes"),
        ("nodes: a\n---\nexpect: {driver: 1}", "site.yaml:3: expected a single document"),
        ("<<: {nodes: a}", "site.yaml:2: <<: unknown key"),
        ("groups:\n  a: {nodes: x}\n  A: {nodes: y}", "site.yaml:4: groups.A: is given twice"),
        ("expect: {driver: \u201c>=535,<580\u201d}", "site.yaml:2: YAML truncates"),
        ("nccl: {tests: [{min_busbw: {2G: 170,5}}]}", "with a comma needs quotes"),
        ("load: {min_tflops: nan}", "site.yaml:2: load.min_tflops: must be a finite number"),
        ("load: {min_host_bandwidth: -1}", "not a number above zero"),
        ("load: {min_host_bandwidth: inf}", "not a number above zero"),
        (
            "nccl: {mpirun: {mca: {odd: $(id)}}}",
            "site.yaml:2: nccl.mpirun.mca.odd: Open MPI passes",
        ),
        ("nccl: {env: {PRTE_MCA_odd: '`id`'}}", "Open MPI passes"),
        ("nccl: {mpirun: {args: [--mca, odd, $A]}}", "args[2]: Open MPI passes"),
        ("description: \a", "site.yaml:2: the control character"),
        (r'description: "\U99999999"', "site.yaml:2: this number is out of range"),
        (r'nodes: {hostfile: "a\0b"}', "site.yaml:2: this escape sequence"),
        (r'access: {user: "\uDC80"}', "a value is not UTF-8"),
    ],
    ids=lambda value: value[:40],
)
def test_config_error_has_file_and_line(load, text, message):
    with pytest.raises(InputError) as raised:
        load(f"extends: crusoe-a100\n{text}\n")
    assert message in str(raised.value)


def test_extends_rejects_a_cycle_and_can_shadow_a_shipped_target(load, tmp_path):
    (tmp_path / "targets/b.yaml").write_text("extends: a")
    with pytest.raises(InputError, match=r"a loop: a\.yaml -> b\.yaml -> a\.yaml"):
        load("extends: b", "a.yaml")
    site_target = load("extends: crusoe-a100\nnodes: x", "crusoe-a100.yaml")
    assert site_target.nodes == ("x",)
    assert site_target.get_group("x").expect.gpus.count == 8
    with pytest.raises(InputError, match="Did you mean 'dgx-a100'"):
        load("extends: dgx-a10")


def test_ambiguous_target_name_is_rejected(load):
    load("nodes: a", "site.yml")
    with pytest.raises(InputError, match=r"could be targets/site\.yaml or targets/site\.yml"):
        load("nodes: b")


def test_numeric_and_boolean_scalars_stay_strings(load):
    target = load("nodes: [no, 1e3]\nnccl: {env: {A: 010, B: 1:30, C: off, D: 1.10, d: 0x1F}}")
    assert target.nodes == ("no", "1e3")
    assert list(target.settings.nccl.env.values()) == ["010", "1:30", "off", "1.10", "0x1F"]


def test_node_references_are_case_insensitive(load):
    target = load(SITE.replace("gpu07", "GPU07") + "groups: {odd: {nodes: Gpu03}}")
    assert (len(target.nodes), target.get_group("gpu03").name) == (16, "odd")
    assert target.waivers[0][1] == {"gpu07"}
    assert select_nodes(target, "GPU[01-02]", "--nodes").nodes == ("gpu01", "gpu02")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("a$:{}-#'\" \t\xa0\u201c\u201d\u2013\x1b[m"))
def test_any_value_round_trips_through_the_resolved_target(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "again.yaml"
    path.write_text(yaml.safe_dump({"nccl": {"env": {"A": value.replace("${", "$${")}}}))
    path.write_text(render_target_yaml(open_target(str(path))))
    assert open_target(str(path)).settings.nccl.env == {"A": value}


def test_variables(load, monkeypatch):
    monkeypatch.setenv("NODES", "n[1-2]")
    monkeypatch.setenv("HUB_TOKEN", "hunter2hunter2")
    target = load(
        "nodes: ${NODES}\naccess:\n  user: ${NOT_SET:-ubuntu}\n"
        "nccl:\n  env:\n    A: $${KEPT}\n    B: x-${HUB_TOKEN}\n"
    )
    assert (target.nodes, target.settings.access.user) == (("n1", "n2"), "ubuntu")
    assert target.settings.nccl.env == {"A": "${KEPT}", "B": "x-hunter2hunter2"}
    assert "hunter2" not in render_target_yaml(target)


def test_group_expectations_survive_in_the_resolved_target(load, tmp_path):
    parted = "version: v1\nmig-configs:\n  ours:\n  - {devices: all, mig-enabled: true, "
    (tmp_path / "targets/mig.yml").write_text(parted + "mig-devices: {3g.40gb: 2}}\n")
    target = load(
        "extends: crusoe-a100\nnodes: a[1-3]\ngroups:\n  split:\n    nodes: a3 b1\n"
        "    expect: {mig: {file: mig.yml}, hpcx: null}\n"
    )
    (tmp_path / "targets/mig.yml").unlink()
    for loaded_target in (target, load(render_target_yaml(target), "resolved.yaml")):
        assert list(loaded_target.groups.values()) == [["a1", "a2"], ["a3", "b1"]]
        assert loaded_target.get_group("b1").expectations["mig"].value[7].instances == {
            "3g.40gb": 2
        }
        assert (
            loaded_target.get_group("b1").expect.hpcx,
            loaded_target.get_group("a1").uses_mig,
        ) == (None, False)


def test_json_schema_accepts_shipped_targets_and_rejects_invalid_keys():
    validator = jsonschema.Draft202012Validator(build_json_schema())
    validator.check_schema(validator.schema)
    site = SITE.replace("2027-03-01", "'2027-03-01'")
    for text in (site, *(path.read_text() for path in TARGETS.glob("*.yaml"))):
        validator.validate(yaml.safe_load(text))
    assert not validator.is_valid({"expect": {"drivr": "535"}})
    assert not validator.is_valid({"access": {"via": "telnet"}})
    assert not validator.is_valid({"expect": {"rdma": {"link": "myrinet"}}})
    assert not validator.is_valid({"groups": {"a": {"expect": {"gpus": {"count": "eight"}}}}})


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data())
def test_corrupted_target_loads_or_raises_input_error(tmp_path_factory, data):
    start = data.draw(st.integers(0, len(SITE) - 1))
    replacement = data.draw(
        st.sampled_from(["", "null", "[]", "{}", "[a]", "{a: b}", "\n", ": ", "-1", "\0"])
    )
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(SITE[:start] + replacement + SITE[start + data.draw(st.integers(0, 30)) :])
    try:
        assert open_target(str(path)).name == "damaged"
    except InputError as raised:
        assert "Traceback" not in str(raised)  # noqa: PT017
