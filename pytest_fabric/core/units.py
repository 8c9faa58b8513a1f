"""Parses and formats sizes, rates and durations. Each parser raises ValueError."""

import re

_QUANTITY = re.compile(
    r"([0-9.,]+(?:[ '_][0-9]{3}(?![0-9]))*[0-9.,]*(?:[eE][-+]?[0-9]{1,2})?)(\D*)"
)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3}){2,}|[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+")
_MAX_CHARACTERS = 64
_PREFIXES = "KMGTP"
_RATE_UNIT = re.compile(r"([MGTmgt])(i?)(B|b|(?i:bits?|bytes?))(?:/s|/sec|ps)")
# Of a port with four lanes, unless the name says otherwise.
_GENERATIONS = {
    "QDR": 40,
    "FDR": 56,
    "EDR": 100,
    "HDR100": 100,
    "HDR": 200,
    "NDR200": 200,
    "NDR": 400,
    "XDR": 800,
}
_SECONDS = {
    "[u\u00b5\u03bc]s(ec)?": 1e-6,
    "ms(ec)?": 1e-3,
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86400,
}


def _split(text: str, example: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(" ".join(text.split())) if len(text) <= _MAX_CHARACTERS else None
    if match is not None:
        unit = match[2].replace(" ", "")
        digits = _normalize_digits(re.sub("[ '_]", "", match[1]), unit, text)
        if re.fullmatch(r"[0-9]*\.?[0-9]+([eE].*)?", digits) and 0 < float(digits) < 1e18:
            return float(digits), unit
    raise ValueError(f"'{text}' is not a number above zero, such as {example}")


def _normalize_digits(digits: str, unit: str, text: str) -> str:
    """Remove thousands separators, and reject a number whose separator is ambiguous."""
    if _THOUSANDS.fullmatch(digits):
        return digits.replace(",", "")
    # 1.360 Gb/s is 1,360 in a German contract. 26.562 GB/s and 1.920 TB are unambiguous.
    if match := re.fullmatch("([1-9][0-9]{0,2})([.,])([0-9]{3})", digits):
        whole, mark, part = match.groups()
        if mark == "," or unit.startswith("M") or (len(whole) == 1 and not unit.startswith("T")):
            raise ValueError(f"'{text}' is ambiguous: write {whole}{part} or {whole}.{part}0")
    return digits.replace(",", ".")


def parse_size(text: str, *, decimal: bool = False) -> int:
    """Return bytes. K, M, G and T are powers of 1,024, or of 1,000 with `decimal`."""
    number, unit = _split(text, "2G")
    match = re.fullmatch(rf"(?:([{_PREFIXES}])(I)?)?(?:B|BYTES?)?", unit.upper())
    if match is None:
        raise ValueError(f"'{text}' is not a size such as 2G, 2GiB or 2147483648")
    power = _PREFIXES.index(match[1]) + 1 if match[1] else 0
    size = round(number * (1000 if decimal and not match[2] else 1024) ** power)
    if size < 1:
        raise ValueError(f"'{text}' is less than one byte")
    return int(size)


def _convert_to_gigabits(number: float, unit: str, text: str) -> float:
    match = _RATE_UNIT.fullmatch(unit)
    # In an all-lowercase unit, "b" can mean bits or bytes.
    if match is None or (unit.islower() and match[3] == "b"):
        raise ValueError(f"'{text}' needs a clear unit: Gb/s for bits or GB/s for bytes")
    bits = 8 if match[3] == "B" or match[3].lower().startswith("byte") else 1
    power = _PREFIXES.index(match[1].upper()) + 1
    return number * bits * ((1024.0 if match[2] else 1000.0) ** power / 1e9)


def parse_gbps(text: str) -> float:
    """Return a link rate in gigabits per second."""
    if rate := _GENERATIONS.get(text.upper()):
        return float(rate)
    number, unit = _split(text, "200 (Gb/s) or HDR")
    is_default_unit = unit in ("", "G", "g", "Gb", "GbE", "Gbit", "gbps")
    return number if is_default_unit else _convert_to_gigabits(number, unit, text)


def parse_gbs(text: str) -> float:
    """Return a bandwidth in gigabytes per second."""
    number, unit = _split(text, "170 (GB/s)")
    return _convert_to_gigabits(number, unit, text) / 8 if unit else number


def parse_time(text: str, unit: str = "s") -> float:
    """Return a duration in `unit`, which is also the unit of a bare number."""
    number, given = _split(text, f"30 ({unit})")
    return (
        number * _get_unit_seconds(given, text) / _get_unit_seconds(unit, text) if given else number
    )


def _get_unit_seconds(unit: str, text: str) -> float:
    for spellings, seconds in _SECONDS.items():
        if re.fullmatch(spellings, unit.lower()):
            return seconds
    raise ValueError(f"'{text}' is not a time such as 50us, 30s, 10m or 2h")


def format_exact_size(size: int) -> str:
    """Return the shortest text that nccl-tests and `parse_size` read as exactly `size`."""
    for power in (3, 2, 1):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power}{_PREFIXES[power - 1]}"
    return str(size)


def format_approximate_size(size: float, *, decimal: bool = False) -> str:
    base, unit = (1000, "B") if decimal else (1024, "iB")
    power = next((power for power in range(5, 0, -1) if size >= base**power), 0)
    return f"{size / base**power:.4g} {_PREFIXES[power - 1] + unit if power else 'B'}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
