"""Parses and formats sizes, bandwidths and times, for files and the command line.

In code, a size is always in bytes, and a bandwidth in bytes per second.
"""

import re
from fractions import Fraction

from tensorway.core.errors import InputError

_QUANTITY = re.compile(
    r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(e[+-]?[0-9]{1,2})?\s*([a-z/ ]{0,16})",
    re.ASCII | re.IGNORECASE,
)
_PREFIXES = {"": 1}
for _power, _letter in enumerate("kmgt", 1):
    _PREFIXES |= {_letter: 1000**_power, f"{_letter}i": 1024**_power}
_UNIT = re.compile(r"([kmgt]i?|)(bits?|bytes?|b)(/s|/sec|ps|)", re.IGNORECASE)
_LARGEST = 1 << 60


def parse_size(text: str) -> int:
    """Return a size in bytes. `8MiB` is binary, `8MB` is decimal, and a bare number is bytes."""
    advice = "write it like 8MiB, 512KiB or 4096"
    number, unit = _split(text, "size", advice)
    match = _UNIT.fullmatch(unit or "B")
    if not match or match[3] or match[2].lower().startswith("bit"):
        raise InputError(f"{text!r} is not a size: {advice}")
    size = number * _PREFIXES[match[1].lower()]
    if size.denominator != 1:
        raise InputError(f"{text!r} is not a whole number of bytes")
    if size > _LARGEST:
        raise InputError(f"{text!r} is too large for a size")
    return int(size)


def parse_bandwidth(text: str) -> float:
    """Return bytes per second. `25Gbit`, `25Gbps` and `25Gb/s` count bits, and `3GB/s` bytes."""
    advice = "write it like 25Gbit, 100Mbit or 3GB/s"
    number, unit = _split(text, "bandwidth", advice)
    if not unit:
        raise InputError(f"bandwidth {text!r} has no unit: {advice}")
    match = _UNIT.fullmatch(unit)
    if not match:
        raise InputError(f"{text!r} is not a bandwidth: {advice}")
    prefix, word, per_second = match.groups()
    # "b" means bits and "B" bytes. Refuse a unit whose case may be an accident, such as "gb/s" or
    # "GBPS", and one that does not say "per second".
    if len(word) == 1 and (not per_second or unit == f"{prefix.lower()}b/s" or per_second == "PS"):
        raise InputError(f"bandwidth {text!r} could be bits or bytes a second: {advice}")
    in_bits = word == "b" or word.lower().startswith("bit")
    bandwidth = number * _PREFIXES[prefix.lower()] / (8 if in_bits else 1)
    if not 1 <= bandwidth <= _LARGEST:
        raise InputError(f"bandwidth {text!r} is out of range: it must be from 1B/s to 2**60B/s")
    return float(bandwidth)


def format_size(size: float) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_bandwidth(bytes_a_second: float) -> str:
    """Format in bits per second, the unit in which links are sold."""
    return _scaled(bytes_a_second * 8, 1000, ("bit", "kbit", "Mbit", "Gbit", "Tbit"))


def format_speed(bytes_a_second: float) -> str:
    """Format in decimal bytes per second, the unit in which copies are measured."""
    return _scaled(bytes_a_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _split(text: str, what: str, advice: str) -> tuple[Fraction, str]:
    match = _QUANTITY.fullmatch(" ".join(text.split()))
    if not match:
        raise InputError(f"{text[:80]!r} is not a {what}: {advice}")
    return Fraction(match[1] + (match[2] or "")), match[3].replace(" ", "")


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(value) >= step - 0.5 and power < len(units) - 1:
        value /= step
        power += 1
    digits = f"{value:.3g}" if abs(value) < 999.5 else f"{value:.0f}"
    return f"{digits} {units[power]}"
