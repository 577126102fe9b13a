"""Formats times, sizes and durations as text."""

from datetime import UTC, datetime, timedelta


def time_text(nanoseconds: int, timespec: str = "milliseconds") -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")


def bytes_text(amount: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if amount >= 0.9995 * size:
            return f"{amount / size:,.{2 - (amount >= 10 * size) - (amount >= 100 * size)}f} {unit}"
    return f"{amount:.0f} B"


def duration_text(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{round(seconds / size, 1):g} {unit}"
