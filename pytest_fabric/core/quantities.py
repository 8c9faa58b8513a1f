"""Parses Kubernetes resource quantities."""

import re
from decimal import Decimal

_QUANTITY = re.compile(r"\+?(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:([eE][+-]?\d\d?)|([a-zA-Z]i?))?")
_FACTORS: dict[str | None, Decimal] = {
    None: Decimal(1),
    **{suffix: Decimal(1000) ** -power for power, suffix in enumerate("mun", start=1)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("kMGTPE", start=1)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", start=1)},
}


def parse_quantity(text: str) -> Decimal | None:
    """Return the value of `text`, or None if it is invalid. 1,000 devices read "1k".

    >>> parse_quantity("1k"), parse_quantity("2Ki"), parse_quantity("8 GB")
    (Decimal('1000'), Decimal('2048'), None)
    """
    match = _QUANTITY.fullmatch(text)
    if match is None or match[3] not in _FACTORS:
        return None
    return Decimal(match[1] + (match[2] or "")) * _FACTORS[match[3]]
