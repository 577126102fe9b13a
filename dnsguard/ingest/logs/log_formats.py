"""The programs whose lines can be read, and what the parsers of lines keep between them."""

from typing import NamedTuple

import numpy as np

from dnsguard.ingest.logs.record_fields import ZEEK_NOTE
from dnsguard.ingest.reader import NO_KIND
from dnsguard.ingest.stream import MAX_RECORD
from dnsguard.jit import Bytes, Ints

ZEEK, EVE, BIND, UNBOUND, DNSMASQ, COREDNS = range(6)
FORMAT_NOTES = {
    ZEEK: ZEEK_NOTE,
    EVE: "EVE has no EDNS: the bound leaves it out.",
    BIND: "BIND logs no EDNS data: the bound leaves it out.",
    UNBOUND: "Unbound logs no EDNS: the bound leaves it out.",
    DNSMASQ: "dnsmasq logs no EDNS, and from 2.91 no letter case: the bound leaves them out.",
    COREDNS: "CoreDNS logs no EDNS and no letter case: the bound leaves them out.",
}
MAX_FIELDS = 32


class Workspace(NamedTuple):
    seen: Ints  # By dialect: 1 once a line of it has come.
    best: Ints  # For `is_best_record_kind`.
    spans: Ints
    inner_spans: Ints
    address: Bytes
    name: Bytes
    message: Bytes  # A line that came wrapped in JSON.

    @staticmethod
    def empty() -> "Workspace":
        seen, spans, inner = (
            np.zeros(n, np.int64) for n in (len(FORMAT_NOTES), *[2 * MAX_FIELDS] * 2)
        )
        address, name, message = (np.empty(n, np.uint8) for n in (16, MAX_RECORD, MAX_RECORD))
        return Workspace(seen, np.array([NO_KIND]), spans, inner, address, name, message)
