"""A finding of one measurement, with the values that fault isolation needs to rank it."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_fabric.core.results import Finding


@dataclass(frozen=True)
class Symptom:
    finding: Finding
    bandwidth: float | None = None  # The measured value, if the finding is about a bandwidth.
    latency: float | None = None  # The measured value, if the finding is about a latency.
    is_missed_threshold: bool = False
    has_known_cause: bool = False  # The finding's next step names a cause that the log shows.


def select_worst_symptoms(symptoms: Iterable[Symptom]) -> list[Symptom]:
    """Return one symptom for each code and device: the failed one with the worst value."""

    def get_sort_key(symptom: Symptom) -> tuple[bool, float]:
        return symptom.finding.severity == "failed", symptom.latency or -(symptom.bandwidth or 0)

    worst_by_key = {
        (symptom.finding.code, symptom.finding.device): symptom
        for symptom in sorted(symptoms, key=get_sort_key)
    }
    return list(worst_by_key.values())


def select_worst_findings(symptoms: Iterable[Symptom]) -> list[Finding]:
    return [symptom.finding for symptom in select_worst_symptoms(symptoms)]
