"""Accessors for the fields that all API objects have. The API omits empty fields."""

from dataclasses import dataclass

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.quantities import parse_quantity
from pytest_fabric.core.raw_data import RawData
from pytest_fabric.core.requests import Response


def get_nested(readings: RawData, *path: str) -> RawData:
    for key in path:
        readings = readings.get_section(key) if readings.raw.get(key) is not None else RawData({})
    return readings


def get_entries(readings: RawData, key: str) -> list[RawData]:
    return [] if readings.raw.get(key) is None else list(map(RawData, readings.get_list(key, dict)))


def get_text(readings: RawData, key: str) -> str:
    return " ".join(readings.get(key, str).split()) if key in readings.raw else ""


def format_reason(status: RawData) -> str:
    """Join the `reason` and `message` fields of `status`."""
    return ": ".join(filter(None, (get_text(status, "reason"), get_text(status, "message"))))


def parse_resource_count(resources: RawData, name: str) -> int:
    if name not in resources.raw:
        return 0
    quantity = parse_quantity(str(resources.raw[name]))
    if quantity is None:
        raise resources.make_invalid_error(name)
    return int(quantity)


@dataclass(frozen=True)
class ApiObject:
    readings: RawData

    @property
    def name(self) -> str:
        return self.readings.get_section("metadata").get_text("name")

    @property
    def spec(self) -> RawData:
        return get_nested(self.readings, "spec")

    @property
    def status(self) -> RawData:
        return get_nested(self.readings, "status")

    def get_label(self, key: str) -> str:
        return get_text(get_nested(self.readings, "metadata", "labels"), key)

    def get_annotation(self, key: str) -> str:
        return get_text(get_nested(self.readings, "metadata", "annotations"), key)

    def get_condition(self, condition_type: str) -> RawData:
        conditions = get_entries(self.status, "conditions")
        return next(
            (
                condition
                for condition in conditions
                if get_text(condition, "type") == condition_type
            ),
            RawData({}),
        )

    def has_condition(self, condition_type: str) -> bool:
        """Return whether the condition of type `condition_type` has the status True."""
        return get_text(self.get_condition(condition_type), "status") == "True"


def parse_object_list[Kind: ApiObject](
    response: Response, object_type: type[Kind], resource: str
) -> list[Kind]:
    """Parse the items of `response` as `object_type`; raise Unknown for an error response."""
    if "error" in response:
        raise Unknown(f"cannot list {resource}: {response['error']}", str(response.get("next", "")))
    return [object_type(RawData(item)) for item in RawData(response).get_list("items", dict)]
