"""Whether an address seems to stand for many hosts, by its last few minutes of traffic."""

from collections.abc import Iterable

import numpy as np

from dnsguard.core.batch import Queries
from dnsguard.core.keys import DOMAIN
from dnsguard.detect.evidence.lookback import ChargedRows
from dnsguard.features.meter.charge import Charges
from dnsguard.jit import Bytes, Ints, kernel

_SHARED_ROLES = ("nat", "forwarder", "resolver", "proxy", "vpn")
_MANY_DOMAINS = 200  # More than one person's browsing.
_PLACES = 2**14  # Domains are told apart by so many values of their hashes.
_ANY, _FAMILIAR = 1, 2


@kernel
def _mark_domains(rows: Queries, charges: Charges, address: Ints, marks: Bytes) -> int:
    """Mark the domains that the address asks for. Return 1 if another asks it."""
    header, lo = address[0], address[1]
    for index in range(len(rows)):
        row = rows[index]
        if row["client_lo"] != lo:
            if row["server_lo"] == lo and row["server_hi"] == header:
                return 1
        elif row["client_hi"] == header and charges[2 * index + DOMAIN]["slot"]:
            charge = charges[2 * index + DOMAIN]
            marks[charge["key_hash"] & _PLACES - 1] |= _ANY | _FAMILIAR * (
                charge["baseline_row"] >= 0
            )
    return 0


def why_shared(address: bytes, role: str | None, recent: Iterable[ChargedRows]) -> str | None:
    if role and role.lower().startswith(_SHARED_ROLES):
        return "role"
    words, marks = np.frombuffer(address, np.int64), np.zeros(_PLACES, np.uint8)
    for charged_rows in recent:
        if _mark_domains(charged_rows.batch.rows, charged_rows.charges.reshape(-1), words, marks):
            return "forwarder"
    # Its unfamiliar domains may be the leak itself, spread over many.
    domains = np.count_nonzero(marks & _FAMILIAR) or np.count_nonzero(marks)
    return "many domains" if domains >= _MANY_DOMAINS else None
