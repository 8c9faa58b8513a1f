"""A mig-parted ConfigMap among the other objects of a Kubernetes manifest."""

import json

import pytest

from pytest_fabric.config.mig_parted import read_entries
from pytest_fabric.core.errors import InputError
from tests.config.test_mig import A100_80, SITE, SITE_LAYOUTS, resolve_from_text, wrap_in_config_map

NAMESPACE = "kind: Namespace\nmetadata: &metadata {name: gpu}\ncopy: *metadata\n"
OTHER_CONFIG = "version: v1\nmig-configs:\n  other:\n    - {devices: all, mig-enabled: false}\n"
SCRIPT = wrap_in_config_map("echo mig-configs\n")


@pytest.mark.parametrize(
    "documents",
    [
        ["", NAMESPACE, wrap_in_config_map(SITE), ""],
        [SITE, NAMESPACE],
        [SCRIPT, wrap_in_config_map(OTHER_CONFIG), wrap_in_config_map(SITE)],
        [json.dumps({"kind": "List", "items": [{}, {"kind": "ConfigMap", "data": {"a": SITE}}]})],
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_config_is_found_in_a_manifest(tmp_path, documents, newline):
    assert (
        resolve_from_text(tmp_path, "---\n".join(documents).replace("\n", newline)) == SITE_LAYOUTS
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_source_has_the_line_number_in_the_manifest(tmp_path, encoding):
    path = tmp_path / "mig.yaml"
    path.write_text(f"{NAMESPACE}---\n{wrap_in_config_map(OTHER_CONFIG)}", encoding=encoding)
    assert [entry.source for entry in read_entries(path, None, A100_80, 1)] == ["mig.yaml:11"]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([wrap_in_config_map(SITE)] * 2, "2 mig-parted documents"),
        ([NAMESPACE] * 2, "not a mig-parted file"),
        ([SITE] * 21, "more than 20"),
    ],
)
def test_ambiguous_or_missing_config_is_rejected(tmp_path, documents, message):
    with pytest.raises(InputError, match=message):
        resolve_from_text(tmp_path, "---\n".join(documents))
