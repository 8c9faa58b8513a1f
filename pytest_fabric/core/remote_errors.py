"""The typed form of a failed request, and its conversion to the stored error response."""

from dataclasses import dataclass
from enum import StrEnum, auto

from pytest_fabric.core.requests import Response


class ErrorKind(StrEnum):
    UNREACHABLE = auto()  # The transport could not start a program on the node.
    AGENT_START = auto()  # The login succeeded, but the agent did not start.
    CONNECTION_LOST = auto()
    TIMEOUT = auto()  # The agent sent no response.
    PROTOCOL = auto()  # The node's output was corrupted, invalid or too large.
    REBOOTED = auto()
    CLOSED = auto()  # The controller closed the connection.
    PRECONDITION = auto()  # The request raised Unknown in the controller.
    INTERNAL = auto()  # An exception in pytest-fabric, in the controller or in the agent.


@dataclass(frozen=True)
class RemoteError:
    """The reason that a request has no result. `reason` names no node, so equal errors fold."""

    kind: ErrorKind
    reason: str
    next_step: str = ""
    traceback: str = ""
    # These two apply to UNREACHABLE only, and are described at UnreachableError.
    is_node_fault: bool = False
    cause: str | None = None

    def to_response(self) -> Response:
        """Return the error in the journal's format."""
        response: Response = {"error": self.reason}
        if self.next_step:
            response["next"] = self.next_step
        if self.traceback:
            response["traceback"] = self.traceback
        if self.kind is ErrorKind.UNREACHABLE:
            response |= {"unreachable": self.is_node_fault, "cause": self.cause}
        return response
