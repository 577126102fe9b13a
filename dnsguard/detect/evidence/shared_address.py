"""Detect addresses that many hosts share, such as NAT gateways and forwarders."""

from collections.abc import Iterable

import numpy as np

from dnsguard.core.batch import Queries
from dnsguard.core.keys import DOMAIN
from dnsguard.core.tiers import TOP_10K, TOP_MILLION, UNLISTED
from dnsguard.detect.evidence.lookback import ChargedRows, Stamps
from dnsguard.features.meter.charge import Charges
from dnsguard.jit import Bytes, Ints, kernel

_SHARED_ROLES = ("nat", "forwarder", "resolver", "proxy", "vpn")
_MANY_DOMAINS = 200  # One person's browsing reaches fewer domains than this in a few minutes.
_HASH_BUCKETS = 2**14  # Distinct domains are counted by the buckets that their hashes fall in.
_SHORT_HOST_BYTES = 12  # An everyday host name, such as `www`, takes no more below its domain.
_MANY_NEW_BYTES = 100
_HAS_BASELINE, _IS_LISTED, _HAS_SHORT_HOST, _HAS_NEW_NAMES = 1, 2, 4, 8


@kernel
def _mark_domains(
    rows: Queries, charges: Charges, stamps: Stamps, address: Ints, marks: Bytes
) -> int:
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
            tier = -1 - charge["baseline_row"]
            is_short = row["name_length"] - stamps[index]["key_length"] <= _SHORT_HOST_BYTES
            marks[charge["key_hash"] & _HASH_BUCKETS - 1] |= (
                _HAS_BASELINE * (tier < 0)
                | _IS_LISTED * (TOP_MILLION <= tier <= TOP_10K)
                | _HAS_SHORT_HOST * (tier == UNLISTED and is_short)
                | _HAS_NEW_NAMES * (charge["new_bytes"] > _MANY_NEW_BYTES)
            )
    return 0


def why_shared(address: bytes, role: str | None, recent: Iterable[ChargedRows]) -> str | None:
    """Return why an address seems to be shared, by its role or recent traffic, or else None."""
    if role and role.lower().startswith(_SHARED_ROLES):
        return "role"
    words, marks = np.frombuffer(address, np.int64), np.zeros(_HASH_BUCKETS, np.uint8)
    for charged_rows in recent:
        rows, charges = charged_rows.batch.rows, charged_rows.charges.reshape(-1)
        if _mark_domains(rows, charges, charged_rows.stamps, words, marks):
            return "forwarder"
    # Known and listed domains count, whereas the others may be one leak that is spread over many.
    # If no domain is known, unlisted domains with everyday host names count too.
    is_known = marks & _HAS_BASELINE > 0
    ordinary = _IS_LISTED if is_known.any() else _IS_LISTED | _HAS_SHORT_HOST
    domains = np.count_nonzero(is_known | ((marks & ordinary > 0) & (marks < _HAS_NEW_NAMES)))
    return "many domains" if domains >= _MANY_DOMAINS else None
