import json
import re
import textwrap
from collections import Counter

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fabric.config.catalogue import find_model, list_models
from pytest_fabric.config.mig import MigLayout, resolve_layouts
from pytest_fabric.core.errors import InputError, Unknown
from pytest_fabric.hardware.nvidia.parse_mig import MigDevice, count_instances
from tests.corpus import CORPUS, list_captures, needs_corpus

A100_40, A100_80, H100 = map(find_model, ["A100-SXM4-40GB", "A100-SXM4-80GB", "H100-SXM5-80GB"])
MIG_MODELS = [model for model in list_models() if model.mig_profiles]
OFF = MigLayout(False, {})
BALANCED = MigLayout(True, {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1})
SITE = """\
version: v1
mig-configs:
  site:
    - devices: all
      mig-enabled: false
    - device-filter: ["0x20B210DE"]
      devices: [1, 7]
      mig-enabled: true
      mig-devices:
        "3g.40gb": 2
"""
SITE_LAYOUTS = (OFF, MigLayout(True, {"3g.40gb": 2}))


def resolve_single(spec, model=A100_80):
    return resolve_layouts(spec, model, 1)[0]


def resolve_from_text(tmp_path, text, model=A100_80, config="site"):
    (tmp_path / "mig.yaml").write_bytes(text.encode())
    return resolve_layouts({"file": str(tmp_path / "mig.yaml"), "config": config}, model, 2)


def wrap_in_config_map(text):
    return "kind: ConfigMap\ndata:\n  config.yaml: |\n" + textwrap.indent(text, "    ")


@pytest.mark.parametrize(
    ("spec", "model", "layout"),
    [
        ("disabled", find_model("L40S"), OFF),
        ("Off", None, OFF),
        ("all-disabled", H100, OFF),
        ("all-enabled", None, MigLayout(True, {})),
        ("all-1g.10gb", A100_80, MigLayout(True, {"1g.10gb": 7})),
        ("all-1g.10gb", A100_40, MigLayout(True, {"1g.10gb": 4})),
        ("all-1g.10gb.me", H100, MigLayout(True, {"1g.10gb+me": 1})),
        ("all-balanced", H100, BALANCED),
        ("all-balanced", find_model("A30"), MigLayout(True, {"1g.6gb": 2, "2g.12gb": 1})),
        ("all-balanced-a100-80", A100_80, BALANCED),
        ({"3G.40GB": "1", "2g.20gb": "1", "1g.10gb": "2", "7g.80gb": "0"}, A100_80, BALANCED),
        ({"4g.40gb": "1", "3g.40gb": "1"}, H100, MigLayout(True, {"4g.40gb": 1, "3g.40gb": 1})),
        ({"1g.24gb+gfx": "4"}, None, MigLayout(True, {"1g.24gb+gfx": 4})),
    ],
)
def test_one_layout_for_all_gpus(spec, model, layout):
    assert resolve_layouts(spec, model, 3) == (layout,) * 3


def test_layouts_by_index():
    spec = {"3": {"7g.80gb": "1"}, "0, 2": "disabled", "1-1": "all-balanced"}
    assert resolve_layouts(spec, H100, 4) == (OFF, BALANCED, OFF, MigLayout(True, {"7g.80gb": 1}))


def test_layout_string_format():
    assert [str(layout) for layout in (OFF, MigLayout(True, {}), BALANCED)] == [
        "MIG disabled",
        "MIG enabled, no instances",
        "2 x 1g.10gb, 1 x 2g.20gb, 1 x 3g.40gb",
    ]


@pytest.mark.parametrize(
    ("spec", "model", "message"),
    [
        ({"3g.20gb": "1"}, H100, "Did you mean '3g.40gb'"),
        ({"1g.10gb": "8"}, H100, "at most 7"),
        ({"3g.40gb": "2", "1g.10gb": "1"}, H100, "do not fit"),
        ({"4g.40gb": "1", "2g.20gb": "2"}, H100, "do not fit"),
        ({"1g.6gb+me": "1", "2g.12gb+me": "1"}, find_model("A30"), "media engines"),
        ({"1g.10gb": "-1"}, H100, "whole number"),
        ({"1g.10gb": "0"}, H100, "Every count is 0"),
        ({"1g.10gb": "1", "1G.10gb": "1"}, H100, "twice"),
        ({"big": "1"}, None, "not a MIG profile"),
        ("all-enabled", find_model("L40S"), "has no MIG"),
        ("all-balanced", None, "outside the catalogue"),
        ("all-balanced-a100-80", A100_40, "not a MIG profile of the A100-SXM4-40GB"),
        ("all-balansed", H100, "Did you mean 'all-balanced'"),
        ("true", H100, "not a MIG layout"),
        ({}, H100, "A MIG layout is"),
        (["3g.40gb"], H100, "A MIG layout is"),
        ({"0-2": "off"}, H100, "No layout is given for GPU 3"),
        ({"0-3": "off", "3": "off"}, H100, "GPU 3 is given two"),
        ({"1-4": "off"}, H100, "no GPU 4"),
        ({"0-3": "off", "1g.10gb": "1"}, H100, "not a GPU index"),
        ({"0-3": {"9g.9gb": "1"}}, H100, "GPU 0-3: "),
        ({"config": "site"}, H100, "file: PATH"),
        ({"file": "absent.yaml"}, H100, "No such file"),
    ],
)
def test_layouts_that_cannot_exist(spec, model, message):
    with pytest.raises(InputError, match=message):
        resolve_layouts(spec, model, 4)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(MIG_MODELS), st.data())
def test_valid_layout_is_within_capacity_and_its_subset_is_valid(model, data):
    profiles = list(model.mig_profiles.values())
    requested = data.draw(st.lists(st.sampled_from(profiles), min_size=2, max_size=5))
    try:
        resolve_single(Counter(profile.name for profile in requested), model)
    except InputError:
        return
    assert sum(profile.slices for profile in requested) <= profiles[-1].slices
    assert sum(profile.memory_slots for profile in requested) <= profiles[-1].memory_slots
    fewer = Counter(profile.name for profile in requested[1:])
    assert resolve_single(fewer, model).instances == fewer


@pytest.mark.parametrize(
    "text",
    [
        SITE,
        "\ufeff" + SITE.replace("\n", "\r\n"),
        wrap_in_config_map(SITE),
        json.dumps({"kind": "ConfigMap", "data": {"config.yaml": SITE}}),
        SITE + "  other:\n    - {devices: all, mig-enabled: false}\n" * 2,
    ],
    ids=["plain", "windows", "config map", "config map as json", "another name twice"],
)
def test_a_site_file(tmp_path, text):
    assert resolve_from_text(tmp_path, text) == SITE_LAYOUTS


def test_a_filter_for_another_model_does_not_apply(tmp_path):
    assert resolve_from_text(tmp_path, SITE, H100) == (OFF, OFF)


def test_the_only_config_needs_no_name(tmp_path):
    (tmp_path / "mig.yaml").write_text(SITE)
    assert resolve_layouts({"file": str(tmp_path / "mig.yaml")}, A100_80, 2) == SITE_LAYOUTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SITE.replace(": 2", ": 3"), "mig.yaml:9: .*at most 2"),
        (wrap_in_config_map(SITE.replace(": 2", ": 3")), "mig.yaml:12: .*at most 2"),
        (SITE.replace("all", "[1]"), "mig.yaml:3: .*no entry applies to A100-SXM4-80GB GPU 0"),
        (SITE.replace("all", "0-3"), "mig.yaml:4: .*list of GPU indexes"),
        (SITE.replace("device-filter", "device_filter"), "mig.yaml:6: .*'device-filter'"),
        (SITE.replace("0x20B210DE", "A100"), "mig.yaml:6: .*not a PCI id"),
        (SITE.replace("10DE", "10DE:0x146310DE"), "mig.yaml:6: .*subsystem"),
        (SITE.replace("true", "false"), "mig.yaml:9: .*'mig-enabled' is false"),
        (SITE.replace("false", "true"), "mig.yaml:4: .*profiles to counts"),
        (SITE.replace("v1", "v2"), "mig.yaml:1: .*must be v1"),
        (SITE.replace("site", "sites"), "Did you mean 'sites'"),
        (SITE + "  site: []\n", "mig.yaml:11: .*twice"),
        ("", "not a mig-parted file"),
        (wrap_in_config_map("a: b\n"), "exactly one mig-parted file"),
    ],
    ids=range(14),
)
def test_bad_site_files(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        resolve_from_text(tmp_path, text)


def test_a_filter_needs_a_model_of_the_catalogue(tmp_path):
    with pytest.raises(InputError, match="not in the catalogue"):
        resolve_from_text(tmp_path, SITE, model=None)


@pytest.mark.parametrize(("path", "expect"), list_captures("mig", "mig-parted-*"))
def test_real_files(path, expect):
    def resolve_config(config, model):
        return resolve_layouts({"file": str(path), "config": config}, model, 8)

    if "custom_config_mig_off" in expect:
        actual = resolve_config("custom-config", A100_40)
        assert [n for n in range(8) if not actual[n].enabled] == expect["custom_config_mig_off"]
        total = sum(sum(layout.instances.values()) for layout in actual)
        assert total == expect["custom_config_instances"]
    elif "all-balanced-a100-80" in expect:
        expected = MigLayout(True, expect["all-balanced-a100-80"])
        assert resolve_config("all-balanced-a100-80", A100_80) == (expected,) * 8
        assert resolve_single("all-balanced-a100-80") == expected
    else:
        expected = MigLayout(True, expect["all_balanced_for_0x233010DE"])
        assert resolve_config("all-balanced", H100) == (expected,) * 8


@needs_corpus
@pytest.mark.parametrize("model", MIG_MODELS, ids=lambda model: model.name)
def test_layout_names_match_nvidia_default_file(model):
    path = CORPUS / "mig" / "mig-parted-default.yaml"
    configs = yaml.safe_load(path.read_bytes())["mig-configs"]
    # NVIDIA's filter for all-1g.35gb omits the H200 NVL.
    pci_id = "0x233510DE" if model.name == "H200-NVL" else f"0x{model.pci_device_ids[0]:X}10DE"
    for profile in ["balanced", *model.mig_profiles]:
        name = f"all-{profile.replace('+', '.')}"
        (entry,) = (e for e in configs[name] if pci_id in e.get("device-filter", pci_id))
        assert resolve_single(name, model).instances == entry["mig-devices"]
    assert resolve_single({"file": str(path), "config": "all-balanced"}, model) == resolve_single(
        "all-balanced", model
    )


def test_compute_instances_of_one_gpu_instance_count_once():
    names = {"1c.3g.71gb": 2, "2c.3g.71gb": 2, "1g.18gb": 9, "1g.18gb+me": 10}
    devices = [MigDevice(f"NVIDIA H200 MIG {name}", number) for name, number in names.items()]
    assert count_instances(devices) == {"3g.71gb": 1, "1g.18gb": 1, "1g.18gb+me": 1}


@pytest.mark.parametrize(
    ("name", "ofa_engines", "profile"),
    [
        ("1g.10gb", 1, "1g.10gb+me"),
        ("1g.10gb+me", 1, "1g.10gb+me"),
        ("1c.2g.12gb", 1, "2g.12gb+me"),
        ("1g.10gb", 0, "1g.10gb"),
        ("7g.80gb", 1, "7g.80gb"),
    ],
)
def test_media_engines_are_detected_if_the_name_omits_them(name, ofa_engines, profile):
    assert count_instances([MigDevice(f"NVIDIA GPU MIG {name}", 1, ofa_engines)]) == {profile: 1}


@pytest.mark.parametrize(
    "names", [[""], ["NVIDIA H200"], ["NVIDIA H200 MIG 1g.1"], ["MIG 1g.5gb", "MIG 2g.10gb"]]
)
def test_inconclusive_names_are_unknown(names):
    with pytest.raises(Unknown):
        count_instances([MigDevice(name, 1) for name in names])


@pytest.mark.parametrize(("path", "expect"), list_captures("nvidia-smi", "L-*"))
def test_real_mig_devices(path, expect):
    names = re.findall(r"MIG \S+", path.read_text().split("GPU 1:")[0])
    # The list has no instance ids. In these captures all split devices share one instance.
    devices = [
        MigDevice(f"{expect['product']} {name}", 99 if "c." in name else number)
        for number, name in enumerate(names)
    ]
    actual = count_instances(devices)
    assert sum(actual.values()) == expect.get("gpu_instances", len(expect["mig_per_gpu"][0]))
    assert resolve_single(actual, find_model(expect["product"])).instances == actual
