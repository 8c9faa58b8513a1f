"""Removes the prefixes that launchers and terminals add to a line, and parses its origin."""

import re
from functools import lru_cache

from pytest_fabric.core import tool_output

INFO = " NCCL INFO "

# mpirun tags every chunk that it forwards, so a tag can occur in the middle of a row.
_TAG = re.compile(
    r"(?:\[?\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\]?)?"
    r"\[(?:[^\[\]\s,]{1,200},)?(?P<rank>\d{1,9})\](?:\[[^\[\]\s]{1,200}\])?<std\w{3,4}>: ?"
)
_PREFIX = re.compile(
    r"(?:> )?"
    r"(?:\[pod/[^\]\s]+\] )?"  # kubectl logs --prefix
    # kubectl logs --timestamps, ts, CI
    r"(?:\[?(?:\d{4}-\d\d-\d\d[T ]|\w{3} [ \d]\d )?\d\d:\d\d:[\d.]+(?:Z|[+-][\d:]+)?\]? )?"
    r"(?: *(?P<rank>\d{1,9}): )?"  # srun --label
)
# MPICH and Intel MPI also tag every chunk. NCCL's "pid:tid [device]" is not a tag.
_MPICH_TAG = re.compile(r"(?P<origin>:\d+ \[\d+\])|\[(?P<rank>\d{1,9})\](?: |$)")
_TIMESTAMP = re.compile(r"\[\d{4}-\d\d-\d\d [\d:.]+\] ")  # NCCL_DEBUG_TIMESTAMP_LEVELS
_PROCESS = re.compile(r":(\d{1,10}):\d{1,10} \[-?\d+\]")


def strip_prefixes(line: str) -> str:
    """Return `line` without ANSI sequences, rank tags and timestamps."""
    line = tool_output.strip_formatting(line)
    if "<std" in line:
        line = _TAG.sub("", line)
    line = _PREFIX.sub("", line, count=1).rstrip()
    if _MPICH_TAG.match(line):
        head, separator, message = line.partition(" NCCL ")
        line = (_MPICH_TAG.sub(r"\g<origin>", head) + separator + message).rstrip()
    return line


def parse_launcher_rank(line: str) -> int | None:
    """Return the rank in the line's mpirun tag or srun label, or None."""
    line = tool_output.strip_formatting(line)
    match = _TAG.search(line) or _MPICH_TAG.match(line) or _PREFIX.match(line)
    return int(match["rank"]) if match and match["rank"] else None


@lru_cache(maxsize=4096)
def parse_origin(head: str) -> tuple[str, str, int] | None:
    """Split the text before an NCCL message into (leading text, host token, pid).

    NCCL does not start a new line, so the token may begin with the end of the leading text.
    """
    head = _TIMESTAMP.sub(" ", strip_prefixes(head))
    matches = list(_PROCESS.finditer(head))
    if not matches:
        return None
    leading_text, space, token = head[: matches[-1].start()].rpartition(" ")
    return leading_text + space, token, int(matches[-1][1])
