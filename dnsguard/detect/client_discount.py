"""Discount a client's bytes under domains with an open incident, so a tunnel opens only one.

Only bytes that the domain was charged too are discounted, because those bytes can still escalate
the domain's incident.
"""

import heapq
from collections.abc import Callable, Container, Iterable

import numpy as np

from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.detect.evidence import ChargedRows
from dnsguard.features.totals import EARLIER_SPANS

# Past this many entries a client gets no discount, and may get an incident of its own.
_MAX_ENTRIES = 2**16
_SAVED = np.dtype([("client", "<i8"), ("start", "<i8"), ("seconds", "<i8"), ("bytes", "<f8")])


class ClientDiscount:
    def __init__(self) -> None:
        # The window lengths, in seconds, of the client rules that have a value.
        self.spans: list[int] = []
        self._pending: list[tuple[int, int, float, str]] = []
        self._totals: dict[tuple[int, int], dict[int, float]] = {}
        # Totals outlive their period, because a backlog may still be judged against them.
        self._expiries: dict[tuple[int, int], int] = {}
        self._seconds = 0

    def add(
        self, charged_rows: ChargedRows, rows: np.ndarray, id_of: Callable[[int], str | None]
    ) -> None:
        """Queue a discount for each of these rows whose domain has an incident.

        `id_of` returns the incident id for a domain's hash, or None.
        """
        if not self.spans or len(self._pending) >= _MAX_ENTRIES:
            return
        charged_rows = charged_rows[rows[charged_rows.charges["slot"][rows].all(axis=1)]]
        charges, client = charged_rows.charges, charged_rows.charges[:, CLIENT]
        windows = charged_rows.judged_times() // (WINDOW_SECONDS * SECOND) * WINDOW_SECONDS
        own_bytes = (
            client["non_question_bits"] + client["case_bits"]
        ) / 8 + charged_rows.batch.rows["unread_bytes"]
        shared_bytes = np.clip(client["bytes"] - own_bytes, 0, charges["bytes"][:, DOMAIN])
        domains, clients = charges["key_hash"].T
        _, firsts, places = np.unique((domains * 3 + clients) ^ windows, True, True)
        amounts = np.bincount(places, shared_bytes)
        largest = np.argsort(-amounts, kind="stable")[: _MAX_ENTRIES - len(self._pending)]
        columns = *(c[firsts[largest]] for c in (windows, clients, domains)), amounts[largest]
        for window, client_hash, domain, amount in zip(*(c.tolist() for c in columns), strict=True):
            if incident_id := id_of(domain):
                heapq.heappush(self._pending, (window, client_hash, amount, incident_id))

    def advance(self, seconds: int, open_ids: Container[str]) -> None:
        """Apply the queued discounts of windows that began by `seconds`, and drop expired totals.

        A queued discount is dropped if its incident is no longer in `open_ids`.
        """
        if seconds != self._seconds:
            self._seconds = seconds
            for period in [p for p, expiry in self._expiries.items() if expiry <= seconds]:
                del self._totals[period], self._expiries[period]
        while self._pending and self._pending[0][0] <= seconds:
            window, client, amount, incident_id = heapq.heappop(self._pending)
            for span in self.spans if incident_id in open_ids else ():
                totals = self._period(window - window % span, span)
                if client in totals or len(totals) < _MAX_ENTRIES:
                    totals[client] = totals.get(client, 0) + amount

    def _period(self, start: int, span: int) -> dict[int, float]:
        """Return a period's discounted bytes by client hash, and put off the period's expiry."""
        self._expiries[start, span] = max(start, self._seconds) + (EARLIER_SPANS + 1) * span
        return self._totals.setdefault((start, span), {})

    def discounted_bytes(self, client_hash: int, span: int, seconds: int) -> float:
        """Return a client's discount in the period of `span` seconds that holds this time."""
        return self._totals.get((seconds - seconds % span, span), {}).get(client_hash, 0)

    def reset_key(self, client_hash: int) -> None:
        for totals in self._totals.values():
            totals.pop(client_hash, None)

    def array(self) -> np.ndarray:
        """Return the totals as an array for a checkpoint."""
        rows = [(c, *period, x) for period, t in self._totals.items() for c, x in t.items()]
        return np.array(rows, _SAVED)

    def resume(self, saved: Iterable[np.void]) -> None:
        """Restore the totals from a checkpoint's array."""
        for client, start, span, amount in (row.item() for row in saved):
            self._period(start, span)[client] = amount
