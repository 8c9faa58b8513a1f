"""Classifies the messages of `dcgmi diag` (dcgm_errors.h). Its table does not print error ids."""

import re
from typing import Literal

MessageCategory = Literal["defect", "tool-error", "advice", "unclassified"]

# The first match counts, so a tool error that quotes a hardware error is a defect.
_PATTERNS: dict[MessageCategory, tuple[str, ...]] = {
    "defect": (
        r"(double|single)-bit ECC|uncorrectable|contained error|faulty memory|NaN-value",
        r"miscompare|memory mismatch|retired page|page retirement|row remap|SRAM Threshold",
        r"corrupt InfoROM|fallen off the bus|Detected XID|SXID|Recovery action|PCIe replay",
        r"NvLink errors|NvLink.{0,20}down|NvLinks are up|errors on NvSwitch|(effective|symbol) BER",
        r"thermal violation|power violation|clocks event|being throttled|exceeded.{0,20}maximum",
        r"did not (exceed|reach)|only achieved|below the (minimum|threshold)|above the threshold",
        r"exceeded the threshold|unsuccessfully (written|wrote)|Fabric State is|IMEX.{0,20}status",
    ),
    "tool-error": (
        r"internal error during the test|Bad parameter to function|Error using DCGM API",
        r"Couldn't allocate at least|Cannot allocate \d+ bytes on the host|out of memory",
        r"connect to the host engine|Could not query field|Unable to get field information",
        r"Unable to add field watches|Unable to generate / collect stat|not supported by this API",
        r"aborted early due to user signal|No valid GPUs passed|could not be accessed directly",
        r"does not have permission|Permission denied|non-root|Cannot load plugins",
        r"(is|was) skipped|Skipping (test|plugin)|too low to attempt|more gpus\. Skipping",
        r"busy or unavailable|driver version is insufficient|no kernel image|unsupported toolchain",
    ),
    "advice": (
        r"Persistence mode|performance-limiting environment variable|graphics contexts open",
    ),
}
# The table wraps lines at any character and pads them, so both sides are compared without spaces.
_COMPILED_PATTERNS = {
    category: re.compile("|".join(patterns).replace(" ", ""), re.IGNORECASE)
    for category, patterns in _PATTERNS.items()
}


def classify_message(message: str) -> MessageCategory:
    text = "".join(message.split())
    matches = (category for category, pattern in _COMPILED_PATTERNS.items() if pattern.search(text))
    return next(matches, "unclassified")
