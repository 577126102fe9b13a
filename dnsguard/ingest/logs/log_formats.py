"""The supported log formats, and the working state that the line parsers share."""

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
    """The state and the scratch buffers that the line parsers keep for one log."""

    seen: Ints  # Indexed by log format: 1 once a line in that format has been seen.
    best: Ints  # The best kind of record seen so far, for `is_best_record_kind`.
    spans: Ints  # The offsets of the current JSON record's fields.
    inner_spans: Ints  # The offsets of the fields of one item in the record's queries or answers.
    address: Bytes
    name: Bytes
    message: Bytes  # The unescaped text of a log line that was wrapped in JSON.

    @staticmethod
    def empty() -> "Workspace":
        seen, spans, inner = (
            np.zeros(n, np.int64) for n in (len(FORMAT_NOTES), *[2 * MAX_FIELDS] * 2)
        )
        address, name, message = (np.empty(n, np.uint8) for n in (16, MAX_RECORD, MAX_RECORD))
        return Workspace(seen, np.array([NO_KIND]), spans, inner, address, name, message)
