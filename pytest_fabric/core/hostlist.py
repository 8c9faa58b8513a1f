"""Expands and folds hostlists such as `gpu[01-16]`.

ClusterShell folds the numbers between the brackets. Its NodeSet cannot do the rest. It sorts, and
the order of adapters gives the rails. It drops a duplicate, which hides a typo. It
builds a range before its size can be checked, refuses Slurm's `gpu[01-100]` and `[::1]:22`, takes
`%`, `^` and `&` for syntax, and folds addresses slowly.
"""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from ClusterShell.RangeSet import RangeSet

from pytest_fabric.core.errors import InputError

_PART = re.compile(r"(?:\[[^\[\]]*\]|[^\s,])+")
_BRACKETS = re.compile(r"(\[[^\[\]]*\])")
_IPV6 = re.compile(r"\[[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*(%[\w.-]+)?\]", re.IGNORECASE)
_RANGE = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?)?")
# PCI and IPv6 addresses stay whole: their numbers are not decimal.
_FOLDABLE = re.compile(r"[A-Za-z0-9_.@-]+(:[0-9]+)?")
_MAX_NAME = 1024
_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,9})(?![0-9])")


def expand(expression: str, limit: int, count: Callable[[int], None] = lambda _: None) -> list[str]:
    """Return the names in their written order. `!` excludes, as in `gpu[01-16]!gpu07`.

    `count` is called with the number of names written, including the excluded ones.

    >>> expand("mlx5_[5,0-1]:1 eth0", limit=8)
    ['mlx5_5:1', 'mlx5_0:1', 'mlx5_1:1', 'eth0']
    """
    names: list[str] = []
    written = 0
    for part in _PART.findall(expression):
        included, *exclusions = (_expand_pattern(pattern, limit) for pattern in part.split("!", 1))
        written += len(included)
        if written > limit:
            raise _make_limit_error(expression, limit)
        count(len(included))
        excluded = set(itertools.chain(*exclusions))
        if unmatched := excluded.difference(included):
            raise InputError(f"{part!r} leaves out {fold(unmatched)}, which it does not contain.")
        names += (name for name in included if name not in excluded)
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"{fold(repeated)} is listed twice.")
    return names


def fold(names: Iterable[str]) -> str:
    """Return the sorted, distinct `names` as the shortest hostlist.

    >>> fold(["gpu04", "gpu03", "gpu05", "login"])
    'gpu[03-05],login'
    """
    whole = []
    numbers_by_shape = defaultdict(list)
    for name in set(names):
        if _FOLDABLE.fullmatch(name):
            pieces = _NUMBER.split(name)
            numbers_by_shape[tuple(pieces[::2])].append(tuple(pieces[1::2]))
        else:
            whole.append(name)
    folded = [
        "".join(itertools.chain(*zip(shape, (*row, ""), strict=True)))
        for shape, rows in numbers_by_shape.items()
        for row in _fold_columns(rows)
    ]
    return ",".join(sorted(whole + folded, key=_get_natural_sort_key))


def check_length(length: int, pattern: str) -> None:
    """Reject an overlong name before a range multiplies it."""
    if length > _MAX_NAME:
        raise InputError(f"{pattern[:80]!r} is longer than {_MAX_NAME} characters, the limit.")


def _expand_pattern(pattern: str, limit: int) -> list[str]:
    pieces = _BRACKETS.split(pattern)
    if not pattern or "!" in pattern:
        raise InputError("'!' stands once, between two names, as in gpu[01-16]!gpu[03,07].")
    if any("[" in text or "]" in text for text in pieces[::2]):
        raise InputError(f"The brackets in {pattern!r} do not match.")
    choices = []
    length = 0
    for piece in pieces:
        is_range = piece.startswith("[") and not _IPV6.fullmatch(piece)
        choices.append(_expand_ranges(piece[1:-1], pattern, limit) if is_range else [piece])
        check_length(length := length + max(map(len, choices[-1])), pattern)
        if math.prod(map(len, choices)) > limit:
            raise _make_limit_error(pattern, limit)
    return ["".join(choice) for choice in itertools.product(*choices)]


def _expand_ranges(ranges: str, pattern: str, limit: int) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item.strip())
        if match is None:
            raise InputError(f"{item!r} in {pattern!r} is not a range such as [01-16] or [1,3-5].")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first:
            raise InputError(f"The range {item} in {pattern!r} runs backwards.")
        if len(numbers) + len(range(first, last + 1, step)) > limit:
            raise _make_limit_error(pattern, limit)
        # As in Slurm, the first number sets the least width, so that [01-100] is allowed.
        width = len(match[1])
        if match[2] and match[2] != f"{last:0{width}}":
            raise InputError(f"The ends of the range {item} in {pattern!r} are padded differently.")
        numbers += (f"{number:0{width}}" for number in range(first, last + 1, step))
    return numbers


def _make_limit_error(expression: str, limit: int) -> InputError:
    return InputError(f"{expression[:80]!r} stands for more than {limit} names, the limit.")


def _fold_columns(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Merge rows that differ in one number only, from the last number to the first."""
    for column in reversed(range(len(rows[0]))):
        rows_by_rest = defaultdict(list)
        for row in rows:
            rows_by_rest[row[:column], row[column + 1 :]].append(row[column])
        rows = [
            (*left, _format_ranges(numbers), *right)
            for (left, right), numbers in rows_by_rest.items()
        ]
    return rows


def _format_ranges(numbers: list[str]) -> str:
    return numbers[0] if len(numbers) == 1 else f"[{RangeSet(','.join(numbers))}]"


def _get_natural_sort_key(text: str) -> tuple[str, str]:
    return _NUMBER.sub(lambda number: number[0].zfill(9), text.replace("[", "")), text
