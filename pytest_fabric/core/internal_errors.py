"""Converts an exception in pytest-fabric into an error response, and logs its traceback.

Exceptions propagate, across threads too, up to the request or the measurement group that they
affect. The checks that depend on that response are then `unknown`.
"""

import logging
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pytest_fabric.core.errors import Unknown
from pytest_fabric.core.remote_errors import ErrorKind, RemoteError
from pytest_fabric.core.requests import Response
from pytest_fabric.core.secrets import Redactor

_LOGGER = logging.getLogger(__name__)
_NEXT_STEP = (
    "This is a bug in pytest-fabric, not a fault of the cluster. "
    "Report it with the `traceback` in evidence/journal.jsonl."
)
_PATH_PREFIX = re.compile(r'(?<=File ")/(?:[^"\n]*/(?=pytest_fabric/)|[^"\n]*/(?=[^"/]+/[^"/]+"))')
_redact = Redactor()


class AgentError(RuntimeError):
    """An agent reported an error for a request whose response is not stored."""

    def __init__(self, node: str, operation: str, error: RemoteError) -> None:
        super().__init__(f"request {operation!r} failed on {node}: {error.reason}")
        if error.traceback:
            self.add_note(error.traceback)


def log_traceback(message: str, formatted_traceback: str) -> None:
    """Log text instead of `exc_info`, which handlers would format without redaction."""
    _LOGGER.error(_redact(f"{message}\n{formatted_traceback}"))


def log_internal_error(error: BaseException) -> RemoteError:
    """Log `error`, and return it as a RemoteError with its traceback."""
    reason = f"pytest-fabric failed: {type(error).__name__}: {error}"
    formatted_traceback = _PATH_PREFIX.sub("", "".join(traceback.format_exception(error)))
    log_traceback(reason, formatted_traceback)
    return RemoteError(ErrorKind.INTERNAL, reason, _NEXT_STEP, formatted_traceback)


def report_internal_error(error: BaseException) -> Response:
    """Log `error`, and return the error response to store for it."""
    return log_internal_error(error).to_response()


def capture_errors[Item](job: Callable[[Item], Response]) -> Callable[[Item], Response]:
    """Wrap `job` so that it returns an error response instead of raising."""

    def run_job(item: Item) -> Response:
        try:
            return job(item)
        except Unknown as error:
            return RemoteError(ErrorKind.PRECONDITION, error.reason, error.next_step).to_response()
        except Exception as error:
            return report_internal_error(error)

    return run_job


def find_agent_error(response: Response) -> RemoteError | None:
    """Return the first exception that an agent reported in `response`, a section or a rank."""
    ranks = response.get("ranks")
    for part in (response, *response.values(), *(ranks if isinstance(ranks, list) else ())):
        if isinstance(part, dict) and "error" in part and "traceback" in part:
            return RemoteError(ErrorKind.INTERNAL, part["error"], _NEXT_STEP, part["traceback"])
    return None


@contextmanager
def redact_log(redact: Redactor) -> Iterator[None]:
    """Also remove the secrets that `redact` knows from logged errors."""

    def redact_record(record: logging.LogRecord) -> bool:
        record.msg = redact(record.msg)
        return True

    _LOGGER.addFilter(redact_record)
    try:
        yield
    finally:
        _LOGGER.removeFilter(redact_record)
