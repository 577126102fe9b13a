"""The `allowances` section: traffic that the operator permits, up to a number of bytes a day."""

import calendar
import re
from dataclasses import dataclass
from datetime import date

from dnsguard.core.names import name_from_text
from dnsguard.core.times import DAY_SECONDS
from dnsguard.model.views import View

MAX_ALLOWANCES = 1000
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Allowance:
    suffix: str
    bytes_per_day: float | str
    reason: str
    clients: tuple[str, ...] = ()  # Addresses, networks and roles. Empty means every client.
    expires: str | None = None  # The last UTC day on which the allowance applies.

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        self.name()
        if not self.daily_bytes() > 0:
            raise ValueError("bytes_per_day must be above 0")
        if not self.reason.strip():
            raise ValueError("reason must say why")
        try:
            self.ends_at()
        except ValueError:
            raise ValueError(f"expires must be like 2026-01-31, not {self.expires!r}") from None

    def name(self) -> bytes:
        """Return the suffix as a DNS name in wire format."""
        return name_from_text(self.suffix)

    def daily_bytes(self) -> float:
        """Return `bytes_per_day` as a number, parsing text such as "50 kB"."""
        if not isinstance(self.bytes_per_day, str):
            return self.bytes_per_day
        if found := re.fullmatch(
            r"(\d+(?:\.\d+)?)\s*([kmg]i?)?b?", self.bytes_per_day.strip().lower()
        ):
            return float(found[1]) * _UNITS[found[2] or ""]
        raise ValueError(f"bytes_per_day must be like 50000 or 50 kB, not {self.bytes_per_day!r}")

    def ends_at(self) -> int:
        """Return when the allowance expires, in epoch seconds. With no expiry, that is in 2200."""
        last_day = date.fromisoformat(self.expires or "2200-01-01")
        return calendar.timegm(last_day.timetuple()) + DAY_SECONDS
