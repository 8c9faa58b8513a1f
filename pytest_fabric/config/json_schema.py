"""Builds the JSON Schema of a target file, for editors."""

from typing import Any

from pytest_fabric.config.extensions import get_target_model, list_extension_keys
from pytest_fabric.config.schema import GROUP_KEYS


def build_json_schema() -> dict[str, Any]:
    """Return the schema of one file: any key may be inherited, null or a `${VARIABLE}`."""
    schema = get_target_model().model_json_schema()
    variable = {"type": "string", "pattern": r"\$\{\w+(:-[^}]*)?\}"}
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
        for key, value in section.get("properties", {}).items():
            annotations = {
                name: value.pop(name) for name in ("title", "description") if name in value
            }
            for mapping in (value, *value.get("anyOf", ())):
                if isinstance(entry := mapping.get("additionalProperties"), dict):
                    mapping["additionalProperties"] = {"anyOf": [entry, {"type": "null"}, variable]}
            section["properties"][key] = {
                **annotations,
                "anyOf": [value, {"type": "null"}, variable],
            }
    overlay = {key: schema["properties"][key] for key in (*GROUP_KEYS, *list_extension_keys())}
    group = {"type": "object", "properties": overlay, "additionalProperties": False}
    schema["properties"]["groups"]["anyOf"][0]["additionalProperties"] = {
        "anyOf": [group, {"type": "null"}]
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
