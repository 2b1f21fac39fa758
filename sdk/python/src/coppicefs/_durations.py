"""Durations. Text is parsed exactly as the `coppice` command parses it, and one table tests both."""

import re
from datetime import timedelta
from decimal import Decimal

Seconds = float | timedelta | str

_HOUR = 3600
_DAY = 24 * _HOUR
_YEAR = 365 * _DAY
_LONGEST = Decimal(2**63 - 1) / 10**9

_UNITS = {
    spelling: Decimal(seconds)
    for spellings, seconds in {
        "ns": "1e-9",
        "us µs μs": "1e-6",
        "ms msec millisecond milliseconds": "1e-3",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": str(_HOUR),
        "d day days": str(_DAY),
        "w wk wks week weeks": str(7 * _DAY),
        "mo mos month months": str(30 * _DAY),
        "y yr yrs year years": str(_YEAR),
    }.items()
    for spelling in spellings.split()
}

_TERM = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?([^\W\d]+)(?:,? and |, ?| )?")


def _parse(text: str) -> Decimal:
    rest = " ".join(text.split()).removeprefix("+")
    total = previous = Decimal(0)
    if rest == "0":
        return total
    while rest or not previous:
        term = _TERM.match(rest)
        if not term or term[2].lower() not in _UNITS:
            raise ValueError(f"{text!r} is not a length of time: write it like 90s, 12h, 30 days, 1mo or 1y")
        number, spelling = term.groups()
        if (spelling == "M" and previous != _HOUR) or (spelling == "m" and previous == _YEAR):
            raise ValueError(f"{text!r} is ambiguous: write {number}min for minutes, or {number}mo for months")
        rest, previous = rest[term.end() :], _UNITS[spelling.lower()]
        total += Decimal(number) * previous
    if total > _LONGEST:
        raise ValueError(f"{text!r} is too long: the limit is 292 years")
    return total


def _duration(time: Seconds) -> str:
    """Returns the API's form of a length of time."""
    if isinstance(time, str):
        return f"{_parse(time):.9f}s"
    return f"{time.total_seconds() if isinstance(time, timedelta) else time:.9f}s"
