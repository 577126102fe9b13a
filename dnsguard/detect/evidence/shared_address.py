"""Detect addresses that many hosts share, such as NAT gateways and forwarders."""

from collections.abc import Iterable

import numpy as np

from dnsguard.core.batch import Queries
from dnsguard.core.keys import DOMAIN
from dnsguard.detect.evidence.lookback import ChargedRows
from dnsguard.features.meter.charge import Charges
from dnsguard.jit import Bytes, Ints, kernel

_SHARED_ROLES = ("nat", "forwarder", "resolver", "proxy", "vpn")
_MANY_DOMAINS = 200  # One person's browsing reaches fewer domains than this in a few minutes.
_HASH_BUCKETS = 2**14  # Distinct domains are counted by the buckets that their hashes fall in.
_ANY, _HAS_BASELINE = 1, 2


@kernel
def _mark_domains(rows: Queries, charges: Charges, address: Ints, marks: Bytes) -> int:
    """Mark the hash bucket of each domain that the address queries.

    Stop and return 1 if another host sends a query to the address, and otherwise return 0.
    """
    hi, lo = address[0], address[1]
    for index in range(len(rows)):
        row = rows[index]
        if row["client_lo"] != lo:
            if row["server_lo"] == lo and row["server_hi"] == hi:
                return 1
        elif row["client_hi"] == hi and charges[2 * index + DOMAIN]["slot"]:
            charge = charges[2 * index + DOMAIN]
            marks[charge["key_hash"] & _HASH_BUCKETS - 1] |= _ANY | _HAS_BASELINE * (
                charge["baseline_row"] >= 0
            )
    return 0


def why_shared(address: bytes, role: str | None, recent: Iterable[ChargedRows]) -> str | None:
    """Return why an address seems to be shared, by its role or recent traffic, or else None."""
    if role and role.lower().startswith(_SHARED_ROLES):
        return "role"
    words, marks = np.frombuffer(address, np.int64), np.zeros(_HASH_BUCKETS, np.uint8)
    for charged_rows in recent:
        if _mark_domains(charged_rows.batch.rows, charged_rows.charges.reshape(-1), words, marks):
            return "forwarder"
    # Domains with a baseline are counted if there are any, because the other domains may be one
    # leak that is spread over many.
    domains = np.count_nonzero(marks & _HAS_BASELINE) or np.count_nonzero(marks)
    return "many domains" if domains >= _MANY_DOMAINS else None
