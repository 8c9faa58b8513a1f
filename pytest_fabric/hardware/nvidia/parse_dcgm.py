"""Parses the output of `dcgmi diag`, as JSON or as a table, from DCGM 3 and 4."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.tool_output import (
    JSON_START,
    list_nonempty_lines,
    make_format_error,
    read_json,
    strip_formatting,
)

DcgmStatus = Literal["Pass", "Fail", "Warn", "Skip", "Not Run"]

_STATUSES: tuple[DcgmStatus, ...] = ("Pass", "Fail", "Warn", "Skip", "Not Run")
_GPU_ID = re.compile(r"(?<!-)\b[0-9]{1,4}\b")  # -1, signed or unsigned, denotes no GPU.
_RESULT_CELL = re.compile(
    r"(?:(?P<entity>[A-Za-z_]+)(?P<id>[0-9]{1,4}): )?(?P<status>[A-Za-z ]+?)"
    r"(?: - (?:All|GPUs?: (?P<ids>[0-9, ]+)))?"
)
_MAX_ROW_COUNT = 2000  # A node of 16 GPUs has a few hundred.
_LAST_ROW = re.compile(r"\+-+\+-+\+")
_ERROR_LINE = re.compile(r"Error: |Unable to (?:complete|run) diagnostic")
_MAX_ERROR_LENGTH = 1000
_METADATA_ROW = re.compile(r"Version|Detected|^Diagnostic$")


@dataclass(frozen=True)
class DcgmSubtest:
    test: str
    gpu: int | None  # None for a result of the whole test, or of another kind of device.
    status: DcgmStatus
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class DcgmDiagnosis:
    results: tuple[DcgmSubtest, ...]
    error: str | None = None  # The reason why the diagnostic could not run.
    version: str | None = None
    driver: str | None = None
    detected_gpus: int = 0  # From the header, which older versions lack.
    serials: Mapping[int, str] = field(default_factory=dict)

    @property
    def tests(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(result.test for result in self.results))

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(sorted({result.gpu for result in self.results if result.gpu is not None}))


class _JsonWarning(BaseModel):
    # DCGM 3.3 uses the plural in its deployment tests.
    warning: str = Field(validation_alias=AliasChoices("warning", "warnings"))


class _DcgmJsonResult(BaseModel):
    status: DcgmStatus
    warnings: list[_JsonWarning | str] | str = []
    entity_group: str = "GPU"
    ids: int | str | list[int] = Field(
        "", validation_alias=AliasChoices("entity_id", "gpu_id", "gpu_ids")
    )


class _JsonTest(BaseModel):
    name: str
    results: list[_DcgmJsonResult] = []
    test_summary: _DcgmJsonResult | None = None


class _JsonCategory(BaseModel):
    tests: list[_JsonTest]


class _JsonVersions(BaseModel):
    version: str | None = None
    driver: str | None = Field(None, alias="Driver Version Detected")


class _JsonBody(_JsonVersions):
    test_categories: list[_JsonCategory] = []
    runtime_error: str | None = None


class _JsonEntity(BaseModel):
    entity_id: int
    serial_num: str = ""


class _JsonEntityGroup(BaseModel):
    entity_group: str
    entities: list[_JsonEntity]


class _DcgmDocument(_JsonVersions):
    body: _JsonBody | list[_JsonCategory] = Field(
        validation_alias=AliasChoices("DCGM Diagnostic", "DCGM GPU Diagnostic")
    )
    metadata: _JsonVersions = _JsonVersions.model_validate({})
    entity_groups: list[_JsonEntityGroup] = []
    device_ids: list[str] = Field([], alias="GPU Device IDs")
    serials: dict[int, str] | None = Field(None, alias="GPU Device Serials")


def parse_dcgm(text: str) -> DcgmDiagnosis:
    return _parse_json(text) if JSON_START.search(strip_formatting(text)) else _parse_table(text)


def _require_failure(diagnosis: DcgmDiagnosis, reason: str) -> DcgmDiagnosis:
    """Raise Unknown with `reason` unless a test failed: a partial report cannot pass."""
    if not any(result.status == "Fail" for result in diagnosis.results):
        raise Unknown(reason, "Get the complete output of dcgmi diag -j.")
    return diagnosis


def _parse_json(text: str) -> DcgmDiagnosis:
    document = read_json(text, _DcgmDocument, "dcgmi diag")
    body = document.body
    if isinstance(body, list):
        return _require_failure(
            DcgmDiagnosis(_list_subtests(body)), "DCGM's JSON has no test_categories"
        )
    serials = document.serials or {
        entity.entity_id: entity.serial_num
        for group in document.entity_groups
        if group.entity_group == "GPU"
        for entity in group.entities
    }
    return DcgmDiagnosis(
        results=_list_subtests(body.test_categories),
        error=body.runtime_error,
        version=document.metadata.version or document.version or body.version,
        driver=document.metadata.driver or document.driver or body.driver,
        detected_gpus=len(document.device_ids or serials),
        serials=serials,
    )


def _list_subtests(categories: list[_JsonCategory]) -> tuple[DcgmSubtest, ...]:
    return tuple(
        subtest
        for category in categories
        for test in category.tests
        for subtest in _iterate_test_results(test)
    )


def _iterate_test_results(test: _JsonTest) -> Iterator[DcgmSubtest]:
    results = test.results + ([test.test_summary] if test.test_summary else [])
    if not results:
        yield DcgmSubtest(test.name, None, "Not Run")
    for result in results:
        raw_warnings = [result.warnings] if isinstance(result.warnings, str) else result.warnings
        warnings = tuple(item if isinstance(item, str) else item.warning for item in raw_warnings)
        for gpu in _parse_gpu_ids(str(result.ids) if result.entity_group == "GPU" else ""):
            yield DcgmSubtest(test.name, gpu, result.status, warnings)


def _parse_gpu_ids(ids: str) -> list[int | None]:
    return [int(number) for number in _GPU_ID.findall(ids)] or [None]


def _parse_table(text: str) -> DcgmDiagnosis:
    lines = list_nonempty_lines(text)
    results: list[DcgmSubtest] = []
    metadata: dict[str, str] = {}
    for name, cells in _split_rows(lines):
        if name.startswith(("Warning", "Error")):
            _attach_warning(results, name, "".join(cells).strip())
        elif _METADATA_ROW.search(name) and not _match_status_cell(cells[0]):
            metadata[name] = "".join(cells).strip()
        elif not name.startswith("Info"):
            results += [subtest for cell in cells for subtest in _parse_cell_results(name, cell)]
    if not results:
        if error := _find_error(lines):
            return DcgmDiagnosis((), error)
        raise make_format_error("the results of dcgmi diag", text)
    end_index = max(index for index, line in enumerate(lines) if line.startswith(("|", "+")))
    diagnosis = DcgmDiagnosis(
        tuple(results),
        # An error before the table is not fatal: dcgmi falls back to an embedded host engine.
        error=_find_error(lines[end_index + 1 :]),
        version=metadata.get("DCGM Version"),
        driver=metadata.get("Driver Version Detected"),
        detected_gpus=len(re.findall(r"\w+", metadata.get("GPU Device IDs Detected", ""))),
    )
    if "Diagnostic" in metadata and _LAST_ROW.fullmatch(lines[end_index]):
        return diagnosis
    return _require_failure(diagnosis, "the dcgmi diag table is truncated")


def _find_error(lines: list[str]) -> str | None:
    """Return dcgmi's error message: the first line that starts one, and all lines after it."""
    for index, line in enumerate(lines):
        if _ERROR_LINE.match(line):
            return " ".join(lines[index:])[:_MAX_ERROR_LENGTH]
    return None


def _split_rows(lines: list[str]) -> list[tuple[str, list[str]]]:
    """Return each named row, with its cell and the cells of its continuation rows."""
    rows: list[tuple[str, list[str]]] = []
    test = ""
    for line in lines:
        if not line.startswith("| ") or line.count("|") < 2:
            continue
        name, cell = line[1:].split("|", 1)
        # Messages wrap in mid-word, so only the cell's padding is removed.
        name, cell = name.strip(), cell.removesuffix("|")[1:].removesuffix("  ")
        if name and _match_status_cell(cell):
            test = name
        if name or _match_status_cell(cell):
            rows.append((name or test, [cell]))
        elif rows:
            rows[-1][1].append(cell)
        if len(rows) > _MAX_ROW_COUNT:
            raise Unknown(
                f"the dcgmi diag table has more than {_MAX_ROW_COUNT} rows",
                "Pass the output of one node.",
            )
    return rows


def _match_status_cell(cell: str) -> re.Match[str] | None:
    match = _RESULT_CELL.fullmatch(cell.strip())
    return match if match and match["status"] in _STATUSES else None


def _parse_cell_results(test: str, cell: str) -> list[DcgmSubtest]:
    match = _match_status_cell(cell)
    if match is None:
        raise make_format_error(f"a result for DCGM's test {test!r}", cell)
    status = _STATUSES[_STATUSES.index(match["status"])]
    ids = match["id"] if match["entity"] == "GPU" else match["ids"]
    return [DcgmSubtest(test, gpu, status) for gpu in _parse_gpu_ids(ids or "")]


def _attach_warning(results: list[DcgmSubtest], row_name: str, warning: str) -> None:
    """Attach `warning` to the GPU that it names in the last test, or else to the whole test."""
    gpu_match = re.search(r"GPU ?([0-9]{1,4})", f"{row_name} {warning}")
    for index, result in enumerate(results):
        applies = gpu_match is None or result.gpu in (None, int(gpu_match[1]))
        if result.test == results[-1].test and applies:
            results[index] = replace(result, warnings=(*result.warnings, warning))
