"""Validates a document against a model, and formats each error with its file and line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pytest_fabric.config.document import Document, KeyPath
from pytest_fabric.core.errors import InputError, suggest_correction

MAX_REPORTED_ERRORS = 10
_MESSAGE_BY_ERROR_TYPE = {
    "missing": "is required",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "tuple_type": "must be a list",
    "string_type": "must be a single value",
    "too_short": "must not be empty",
    "bool_parsing": "must be true or false",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
}


def remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: remove_nulls(item) for key, item in value.items() if item is not None}
    return [remove_nulls(item) for item in value] if isinstance(value, list) else value


def validate_section[Model: BaseModel](model: type[Model], document: Document, *path: str) -> Model:
    data = document.data
    for key in path:
        data = data[key]
    non_null_data = remove_nulls(data)
    try:
        section = model.model_validate(non_null_data)
    except ValidationError as validation_error:
        raise _convert_validation_errors(
            validation_error.errors(), model, document, path, data
        ) from None
    except UnicodeEncodeError as error:  # pydantic cannot format an error that quotes such a value.
        raise InputError(f"{document.name}: a value is not UTF-8: {error.object!a}") from None
    try:
        if non_null_data != data:  # A null under a mistyped key removes nothing.
            model.model_validate(data)
    except ValidationError as validation_error:
        if unknown := [error for error in validation_error.errors() if _is_unknown_key(error)]:
            raise _convert_validation_errors(unknown, model, document, path, data) from None
    return section


def _is_unknown_key(error: ErrorDetails) -> bool:
    return error["type"] == "extra_forbidden"


def _convert_validation_errors(
    errors: list[ErrorDetails], model: type[BaseModel], document: Document, path: KeyPath, data: Any
) -> InputError:
    messages: dict[KeyPath, str] = {}
    # An unknown key comes first: it is usually why another one is missing.
    for error in sorted(errors, key=_is_unknown_key, reverse=True):
        key_path = (*path, *_get_document_path(error, data))
        is_consequence = error["type"] == "too_short" and any(
            other[: len(key_path)] == key_path for other in messages
        )
        if not is_consequence and len(messages) < MAX_REPORTED_ERRORS:
            messages.setdefault(
                key_path, str(document.make_error(key_path, _format_error(error, model)))
            )
    return InputError("\n".join(messages.values()))


@contextmanager
def locate_errors(document: Document, *path: str | int) -> Iterator[None]:
    """Prefix any InputError raised in the block with the file and line of the key at `path`."""
    try:
        yield
    except InputError as error:
        raise document.make_error(path, str(error)) from None


def _get_document_path(error: ErrorDetails, data: Any) -> KeyPath:
    """Return the location of `error`, without the names of union members that pydantic adds."""
    if error["type"] == "missing":
        return error["loc"]
    for depth, key in enumerate(error["loc"]):
        if not isinstance(data, list if isinstance(key, int) else dict):
            return error["loc"][:depth]
        if isinstance(data, dict) and key not in data:
            return error["loc"][:depth]
        data = cast(Any, data)[key]
    return error["loc"]


def _format_error(error: ErrorDetails, model: type[BaseModel]) -> str:
    if _is_unknown_key(error):
        keys = _list_sibling_keys(error["loc"], model)
        hint = suggest_correction(str(error["loc"][-1]), keys) or f" Known here: {', '.join(keys)}."
        return f"unknown key.{hint}"
    if error["type"] == "too_long":
        return f"more than {error['ctx']['max_length']} entries, the limit"
    if error["type"] == "literal_error":
        return f"'{error['input']}' is not one of {error['ctx']['expected']}"
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    return _MESSAGE_BY_ERROR_TYPE.get(error["type"], message)


def _list_sibling_keys(path: KeyPath, model: type[BaseModel]) -> list[str]:
    for key in path[:-1]:
        if isinstance(key, str) and key in model.model_fields:
            model = next(find_section_models(model.model_fields[key].annotation), model)
    return list(model.model_fields)


def find_section_models(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in get_args(annotation):
        yield from find_section_models(argument)
    if not get_args(annotation) and hasattr(annotation, "model_fields"):
        yield annotation
