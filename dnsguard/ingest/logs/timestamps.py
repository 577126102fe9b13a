"""Parse log timestamps: ISO 8601, BIND's format, and syslog's with or without a year."""

import numpy as np

from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.ingest.logs.keywords import keyword_number, keyword_table, numbered
from dnsguard.ingest.logs.text_fields import COLON, DOT, SPACE, ZERO, is_digit, peek, read_fraction
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import byte, load

# The kinds of timestamp, from least to most complete. A timestamp with no zone is parsed as if it
# were in UTC, and a timestamp with no year as if it were in PLACEHOLDER_YEAR.
NO_TIMESTAMP, NO_YEAR, NO_ZONE, ABSOLUTE = range(4)
PLACEHOLDER_YEAR = 1972  # A leap year, so that 29 February is valid.
# Until `LocalTimeResolver` converts a row's time, the row's flags hold the kind from this bit up.
KIND_SHIFT = 6

_MONTHS = keyword_table(numbered(1, "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec"))
_DASH, _SLASH, _PLUS, _COMMA, _Z = b"-/+,Z"
_UTC = int.from_bytes(b" UTC", "little")
_SHORTEST = len("Jan 1 01:00:00")
_NOT_DIGITS = -(10**6)


@inline
def _two_digits(data: np.ndarray, at: int) -> int:
    """Return a two-digit number, or for non-digits a value that makes any year negative."""
    high, low = byte(data, at), byte(data, at + 1)
    return 10 * (high - ZERO) + low - ZERO if is_digit(high) & is_digit(low) else _NOT_DIGITS


@inline
def _days_since_epoch(year: int, month: int, day: int) -> int:
    """Return the number of days from 1 January 1970 to a date."""
    # Years start in March here, so that a leap day comes last.
    year, month = year - (month < 3), (month + 9) % 12
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * month + 2) // 5 + day - 719469


@noinline
def read_timestamp(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """Parse the timestamp at `at`, and return its kind, its nanoseconds and its end offset."""
    if end - at < _SHORTEST:
        return NO_TIMESTAMP, -1, at
    kind, fifth = NO_ZONE, byte(data, at + 4)
    if fifth in (_DASH, _SLASH) and byte(data, at + 7) == fifth:
        year_at, month, day, clock = (
            at,
            _two_digits(data, at + 5),
            _two_digits(data, at + 8),
            at + 11,
        )
    elif byte(data, at + 2) == _DASH and byte(data, at + 6) == _DASH:
        month, day = keyword_number(_MONTHS, data, at + 3, at + 6), _two_digits(data, at)
        year_at, clock = at + 7, at + 12
    elif byte(data, at + 1) == _DASH and byte(data, at + 5) == _DASH and is_digit(byte(data, at)):
        month, day = keyword_number(_MONTHS, data, at + 2, at + 5), byte(data, at) - ZERO
        year_at, clock = at + 6, at + 11
    elif byte(data, at + 3) == SPACE:
        kind, month, clock = NO_YEAR, keyword_number(_MONTHS, data, at, at + 3), at + 7
        year_at, day = -1, _two_digits(data, at + 4)
        if day < 0:
            clock -= fifth != SPACE
            day = byte(data, clock - 2) - ZERO
    else:
        return NO_TIMESTAMP, -1, at
    if clock + 8 > end or byte(data, clock + 2) != COLON or byte(data, clock + 5) != COLON:
        return NO_TIMESTAMP, -1, at
    hour, minute, second = (
        _two_digits(data, clock),
        _two_digits(data, clock + 3),
        _two_digits(data, clock + 6),
    )
    fraction, after, offset = 0, clock + 8, 0
    if peek(data, after, end) in (DOT, _COMMA):
        fraction, after = read_fraction(data, after + 1, end)

    sign = peek(data, after, end)
    if kind == NO_YEAR:
        has_year = after + 5 < end and sign == SPACE and byte(data, after + 5) == SPACE
        if (
            has_year
            and 19 <= _two_digits(data, after + 1) <= 20
            and _two_digits(data, after + 3) >= 0
        ):
            kind, year_at, after = NO_ZONE, after + 1, after + 5
    elif sign == _Z or (after + 4 <= end and load(data, after, 4) == _UTC):
        kind, after = ABSOLUTE, after + (1 if sign == _Z else 4)
    elif sign in (_PLUS, _DASH) and after + 3 <= end and _two_digits(data, after + 1) >= 0:
        kind, offset = ABSOLUTE, 60 * _two_digits(data, after + 1)
        after += 3 + (peek(data, after + 3, end) == COLON)
        if after + 2 <= end and _two_digits(data, after) >= 0:
            offset, after = offset + _two_digits(data, after), after + 2
        offset = offset if sign == _PLUS else -offset
    year = (
        100 * _two_digits(data, year_at) + _two_digits(data, year_at + 2)
        if year_at >= 0
        else PLACEHOLDER_YEAR
    )
    is_date = 1970 <= year <= 2100 and 1 <= month <= 12 and 1 <= day <= 31
    if not (is_date and 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second <= 60):
        return NO_TIMESTAMP, -1, at
    seconds = (
        _days_since_epoch(year, month, day) * DAY_SECONDS
        + 60 * (60 * hour + minute - offset)
        + second
    )
    return kind, seconds * SECOND + fraction, after


@inline
def timestamp_flags(kind: int) -> int:
    """Return the row flags that tell `LocalTimeResolver` what a timestamp of this kind lacks."""
    return kind << KIND_SHIFT if kind != ABSOLUTE else 0
