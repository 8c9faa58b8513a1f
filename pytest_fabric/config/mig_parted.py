"""Reads a site's mig-parted file with the semantics of `nvidia-mig-parted assert`."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pytest_fabric.config.catalogue import GpuModel
from pytest_fabric.config.document import MAX_BYTES, Document, KeyPath, build_document, compose_yaml
from pytest_fabric.config.text_file import read_bytes
from pytest_fabric.core.errors import InputError, suggest_correction

_CONFIGS = "mig-configs"
_CONFIGS_KEY = re.compile(rf"""(?:^|[{{,])[ \t]*["']?{_CONFIGS}["']? *:""", re.MULTILINE)
_DOCUMENT_START = re.compile(r"^(?=---(?:\s|$))", re.MULTILINE)
_MAX_DOCUMENTS = 20
_KEYS = ("devices", "device-filter", "mig-enabled", "mig-devices")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DEVICE_FILTER = re.compile(r"0x([0-9a-f]{4})([0-9a-f]{4})(:0x[0-9a-f]{8})?", re.IGNORECASE)
_NVIDIA = 0x10DE


@dataclass(frozen=True)
class MigPartedEntry:
    source: str
    enabled: bool
    instances: dict[str, Any]  # As written; the caller checks them against the model.


def read_entries(
    path: Path, config: str | None, model: GpuModel | None, gpu_count: int
) -> list[MigPartedEntry]:
    """Return the entry for each GPU. As in mig-parted, the last matching entry applies."""
    document = _read_document(path, config)
    config = _select_config(document, config)
    raw_entries = document.data[_CONFIGS][config]
    if not isinstance(raw_entries, list):
        raise document.make_error((_CONFIGS, config), "must be a list of entries")
    by_gpu: dict[int, MigPartedEntry] = {}
    for number, fields in enumerate(raw_entries):
        key_path = (_CONFIGS, config, number)
        entry = _parse_entry(document, key_path, fields)
        indexes = _parse_indexes(document, key_path, fields["devices"], gpu_count)
        if _matches_device_filter(document, key_path, fields.get("device-filter"), model):
            by_gpu.update(dict.fromkeys(indexes, entry))
    if missing := [str(index) for index in range(gpu_count) if index not in by_gpu]:
        gpu_description = f"{model.name if model else 'the'} GPU {', '.join(missing)}"
        raise document.make_error((_CONFIGS, config), f"no entry applies to {gpu_description}")
    return [by_gpu[index] for index in range(gpu_count)]


def _read_document(path: Path, config: str | None) -> Document:
    roots = _compose_documents(read_bytes(path, MAX_BYTES), path.name)
    root = _select_document(roots, path.name, config)
    document = _remove_duplicate_configs(root, path.name, config)
    if isinstance(document.data, dict) and document.data.get("kind") == "ConfigMap":
        text, name = _extract_embedded_file(document, root)
        document = _remove_duplicate_configs(compose_yaml(text, name), name, config)
    data = document.data
    if not (isinstance(data, dict) and isinstance(data.get(_CONFIGS), dict)):
        raise InputError(f"{path.name} is not a mig-parted file: it has no '{_CONFIGS}'.")
    if data.get("version") != "v1":
        raise document.make_error(("version",), "must be v1")
    return document


def _compose_documents(data: bytes, name: str) -> list[yaml.Node]:
    """Compose the YAML documents that mention mig-configs, with the file's line numbers.

    The other documents of a manifest may use aliases and tags, which `compose_yaml` rejects.
    """
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    manifest = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    texts = _DOCUMENT_START.split(re.sub(r"\r\n?", "\n", manifest))
    if len(texts) == 1:
        return [root] if (root := compose_yaml(data, name)) else []
    if sum(_CONFIGS in text for text in texts) > _MAX_DOCUMENTS:
        raise InputError(f"{name} has more than {_MAX_DOCUMENTS} documents with '{_CONFIGS}'.")
    roots, line_offset = [], 0
    for text in texts:
        if _CONFIGS in text and (root := compose_yaml("\n" * line_offset + text, name)):
            roots.append(root)
        line_offset += text.count("\n")
    return roots


def _select_document(roots: list[yaml.Node], name: str, config: str | None) -> yaml.Node | None:
    """Select the mig-parted document from a manifest or a Kubernetes List.

    If there are several, exactly one must define `config`.
    """
    objects: list[yaml.Node] = []
    for root in roots:
        items = _get_child(root, "items")
        objects += items.value if isinstance(items, yaml.SequenceNode) else [root]
    candidates = [
        node for node in objects if _get_child(node, _CONFIGS) or _find_embedded_files(node)
    ]
    if len(candidates) > 1:
        matches = [node for node in candidates if config in _list_config_names(node, name)]
        if len(matches) == 1:
            return matches[0]
        lines = ", ".join(str(node.start_mark.line + 1) for node in candidates)
        raise InputError(
            f"{name} has {len(candidates)} mig-parted documents (lines {lines}). "
            "Set 'config' to a name that exactly one of them defines."
        )
    return next(iter(candidates or objects), None)


def _find_embedded_files(config_map: yaml.Node | None) -> list[tuple[str, yaml.ScalarNode]]:
    return [
        (key, value)
        for key, value in _list_items(_get_child(config_map, "data"))
        if isinstance(value, yaml.ScalarNode) and _CONFIGS_KEY.search(value.value)
    ]


def _list_config_names(root: yaml.Node, name: str) -> list[str]:
    files = [compose_yaml(file.value, f"{name}[{key}]") for key, file in _find_embedded_files(root)]
    return [key for node in (root, *files) for key, _ in _list_items(_get_child(node, _CONFIGS))]


def _extract_embedded_file(config_map: Document, root: yaml.Node | None) -> tuple[str, str]:
    """Return the text of the embedded file, and the name to which its line numbers refer."""
    files = _find_embedded_files(root)
    if len(files) != 1:
        raise config_map.make_error(("data",), "must contain exactly one mig-parted file, as text")
    key, file = files[0]
    if file.style == "|":
        return "\n" * (file.start_mark.line + 1) + file.value, config_map.name
    return file.value, f"{config_map.name}[{key}]"


def _remove_duplicate_configs(root: yaml.Node | None, name: str, config: str | None) -> Document:
    """Keep the last of each duplicate name except `config`. DeepOps ships such duplicates."""
    configs = _get_child(root, _CONFIGS)
    if config and isinstance(configs, yaml.MappingNode):
        last = dict(_list_items(configs))
        configs.value = [
            (key, value)
            for key, value in configs.value
            if key.value == config or last.get(str(key.value), value) is value
        ]
    return build_document(root, name)


def _list_items(node: yaml.Node | None) -> list[tuple[str, yaml.Node]]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return [(key.value, value) for key, value in pairs if isinstance(key, yaml.ScalarNode)]


def _get_child(node: yaml.Node | None, key: str) -> yaml.Node | None:
    return dict(_list_items(node)).get(key)


def _select_config(document: Document, config: str | None) -> str:
    names: list[str] = list(document.data[_CONFIGS])
    if config is None:
        if len(names) != 1:
            raise InputError(f"{document.name} has {len(names)} configs. Choose one with 'config'.")
        return names[0]
    if config not in names:
        raise InputError(
            f"{document.name} has no config {config!r}.{suggest_correction(config, names)}"
        )
    return config


def _parse_entry(document: Document, key_path: KeyPath, fields: Any) -> MigPartedEntry:
    for key in fields if isinstance(fields, dict) else ():
        if key not in _KEYS:
            raise document.make_error(
                (*key_path, key), f"unknown key.{suggest_correction(key, _KEYS)}"
            )
    if not (isinstance(fields, dict) and "devices" in fields and "mig-enabled" in fields):
        raise document.make_error(key_path, "an entry needs 'devices' and 'mig-enabled'")
    enabled = _BOOLEANS.get(str(fields["mig-enabled"]).lower())
    if enabled is None:
        raise document.make_error((*key_path, "mig-enabled"), "must be true or false")
    instances, instances_path = fields.get("mig-devices"), (*key_path, "mig-devices")
    if enabled and not isinstance(instances, dict):
        raise document.make_error(instances_path, "must map profiles to counts, or be {} for none")
    if instances and not enabled:
        raise document.make_error(instances_path, "lists instances, but 'mig-enabled' is false")
    return MigPartedEntry(document.source(*instances_path), enabled, instances or {})


def _parse_indexes(
    document: Document, key_path: KeyPath, devices: Any, gpu_count: int
) -> list[int]:
    if str(devices).lower() == "all":
        return list(range(gpu_count))
    if isinstance(devices, list) and all(re.fullmatch("[0-9]{1,4}", str(n)) for n in devices):
        return [int(index) for index in devices]
    raise document.make_error((*key_path, "devices"), "must be 'all' or a list of GPU indexes")


def _matches_device_filter(
    document: Document, key_path: KeyPath, ids: Any, model: GpuModel | None
) -> bool:
    if not ids:
        return True
    key_path = (*key_path, "device-filter")
    if model is None:
        raise document.make_error(
            key_path,
            "the GPU model's PCI id is not in the catalogue; write the layout in the target",
        )
    subsystems = []
    for text in ids if isinstance(ids, list) else [ids]:
        match = _DEVICE_FILTER.fullmatch(str(text))
        if match is None:
            raise document.make_error(key_path, f"{text!r} is not a PCI id such as 0x233010DE")
        if int(match[1], 16) in model.pci_device_ids and int(match[2], 16) == _NVIDIA:
            subsystems.append(match[3])
    if subsystems and all(subsystems):
        raise document.make_error(
            key_path,
            "the model does not determine the subsystem id; write the layout in the target",
        )
    return bool(subsystems)
