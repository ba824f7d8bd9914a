"""Sizes, rates and durations as people type them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

from shardplan.model.errors import InputError

MAX_BYTES = 2**50
"""The largest size of anything. Sums of thousands of these still fit in 64 bits."""

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for unit, base in (("b", 1000), ("ib", 1024))
}
_RATE = re.compile(
    r"(?P<prefix>[kmgtp]i?)?(?P<unit>b|bits?|bytes?)(?P<per>/s|/sec|ps)\s*$", re.I | re.A
)
_NANOSECONDS = {"": 10**9, "s": 10**9, "ms": 10**6, "us": 1000, "\u03bcs": 1000, "ns": 1}


def parse_bytes(value: object) -> int:
    """Reads "45MB", "16 GiB" or a number of bytes."""
    size = _parse(value, _BYTES, "a size such as 45MB, 16GiB or a number of bytes")
    if size > MAX_BYTES:
        raise InputError(f"{value!r} is above the limit of 1 PiB")
    return int(size)


def parse_rate(value: object) -> float:
    """Reads "16GB/s", "100Gb/s" (bits) or a number of bytes per second."""
    expected = "a rate such as 16GB/s or 100Gbit/s"
    rate = _RATE.search(str(value))
    if not rate:
        return float(_parse(value, {"": 1}, expected))
    prefix = rate["prefix"] or ""
    amount = _parse(value, {rate[0].strip().casefold(): _BYTES[f"{prefix.lower()}b"]}, expected)
    # In "gb/s" or "GBPS", all in one case, the B does not tell. But kilo is rightly "k".
    is_lower_case = rate["unit"] == "b" and prefix == prefix.lower() and prefix != "k"
    if (is_lower_case and rate["per"] != "ps") or rate["unit"] + rate["per"] == "BPS":
        number = f"{str(value)[: rate.start()]}{prefix.capitalize()}"
        raise InputError(f"{value!r} may be bits or bytes; write {number}bit/s or {number}B/s")
    is_bits = rate["unit"] == "b" or rate["unit"].lower().startswith("bit")
    return float(amount / 8 if is_bits else amount)


def parse_seconds(value: object) -> float:
    """Reads "5us", "1.5 ms" or a number of seconds."""
    return float(_parse(value, _NANOSECONDS, "a time such as 5us or 1.5ms") / 10**9)


def parse_headroom(value: object) -> float:
    """Reads a share of the memory ("10%" or 0.1), or a size."""
    if isinstance(value, str) and value.strip().endswith("%"):
        share = _parse(value.strip()[:-1], {"": 1}, "a percentage") / 100
        if share >= 1:
            raise InputError(f"a headroom of {value} leaves no memory")
        return float(share)
    amount = _parse(value, _BYTES, "a headroom such as 10% or 500MB")
    return float(amount) if amount < 1 else int(amount)


def _parse(value: object, units: Mapping[str, int], expected: str) -> Decimal:
    pattern = r"\s*(\d[\d_]*\.?\d*(?:e[+-]?\d{1,3})?|\.\d+)\s*(\S*)\s*"
    match = re.fullmatch(pattern, str(value).casefold())
    if not match or match[2] not in units:
        raise InputError(f"expected {expected}, not {value!r}")
    return Decimal(match[1].replace("_", "")) * units[match[2]]


Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Rate = Annotated[float, BeforeValidator(parse_rate), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Headroom = Annotated[float, BeforeValidator(parse_headroom)]
