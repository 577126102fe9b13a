"""Fill a query row from the named fields that Zeek's and Suricata's records share.

Field f of the current record is data[spans[2 * f] : spans[2 * f + 1]]. An unset field ends at 0.
"""

import numpy as np

from dnsguard.core.batch import HAS_ID, HAS_RCODE, UNREAD
from dnsguard.core.times import SECOND
from dnsguard.ingest.logs.keywords import set_type
from dnsguard.ingest.logs.text_fields import read_address, read_number
from dnsguard.ingest.sink import Sink, keep_nameless, keep_unread
from dnsguard.ingest.stats import MALFORMED, NO_NAME, NO_TIME, NOT_A_QUERY, OTHER_TRAFFIC, USED
from dnsguard.jit import inline

ZEEK_FIELDS = (
    *("ts", "id.orig_h", "query", "id.orig_p", "id.resp_h", "id.resp_p", "qtype", "opcode"),
    *("original_query", "trans_id", "rcode", "answers", "qtype_name"),
)
(
    TIME, CLIENT, NAME, PORT, SERVER, SERVER_PORT, TYPE, OPCODE, ORIGINAL_NAME, ID, RCODE, ANSWERS,
    TYPE_NAME,
) = range(len(ZEEK_FIELDS))  # fmt: skip

# How far out of order a Zeek log may be. Zeek writes a row at the reply or at a timeout, but dates
# the row by the query. Delays of 80 s have been seen.
ZEEK_LATENESS = 120 * SECOND
ZEEK_NOTE = (
    "Zeek logs no EDNS, and no letter case but in original_query: the bound leaves them out."
)


@inline
def span(spans: np.ndarray, field: int) -> tuple[int, int]:
    """Return the start and end offsets of a field's value."""
    return spans[2 * field], spans[2 * field + 1]


@inline
def has(spans: np.ndarray, field: int) -> bool:
    """Return whether a field is set in the current record."""
    return bool(spans[2 * field + 1])


@inline
def _read_uint16(data: np.ndarray, spans: np.ndarray, field: int) -> int:
    """Return a 16-bit field's value: 0 if the field is unset, and -1 if it is invalid."""
    at, end = span(spans, field)
    number = read_number(data, at, end) if end else 0
    return number if number < 2**16 else -1


@inline
def fill_row(
    data: np.ndarray,
    spans: np.ndarray,
    name_size: int,
    scratch: np.ndarray,
    sink: Sink,
    row: np.void,
) -> int:
    """Set a row's addresses, port, id and type. Return USED, or the reason to skip the record."""
    server_port, port = _read_uint16(data, spans, SERVER_PORT), _read_uint16(data, spans, PORT)
    query_type, opcode = _read_uint16(data, spans, TYPE), _read_uint16(data, spans, OPCODE)
    transaction = _read_uint16(data, spans, ID)
    if min(server_port, port, query_type, opcode, transaction) < 0:
        return MALFORMED
    # Zeek's dns.log also holds NetBIOS, mDNS and LLMNR.
    if server_port and not sink.dns_ports[server_port]:
        return OTHER_TRAFFIC
    if row["time"] < 0:
        return NO_TIME
    row["port"], row["type"], row["id"] = port, query_type, transaction
    if has(spans, ID):
        row["flags"] |= HAS_ID
    at, end = span(spans, CLIENT)
    is_client, row["client_hi"], row["client_lo"] = read_address(data, at, end, scratch)
    at, end = span(spans, SERVER)
    is_server, row["server_hi"], row["server_lo"] = read_address(data, at, end, scratch)
    if not is_client or (end and not is_server):
        return MALFORMED
    if opcode:  # The attacker can set any opcode, such as UPDATE, and the name still carries data.
        return keep_unread(sink, row, name_size, UNREAD, NOT_A_QUERY) if name_size else NOT_A_QUERY
    if not has(spans, TYPE) and has(spans, TYPE_NAME):
        at, end = span(spans, TYPE_NAME)
        set_type(data, at, end, row)
    return USED


@inline
def keep_zeek_nameless(spans: np.ndarray, sink: Sink, row: np.void) -> int:
    """Handle a Zeek record that has no name, and return NO_NAME.

    A record with a type was a query, and is kept. A record without a type was only a response.
    """
    is_query = has(spans, TYPE) or has(spans, TYPE_NAME)
    return keep_nameless(sink, row, NO_NAME) if is_query else NO_NAME


@inline
def add_zeek_answer(data: np.ndarray, spans: np.ndarray, row: np.void) -> None:
    """Set the row's rcode and answer size from a Zeek record, if the record has an rcode."""
    rcode = _read_uint16(data, spans, RCODE)
    if has(spans, RCODE) and rcode >= 0:
        at, end = span(spans, ANSWERS)
        row["rcode"], row["answer_bytes"] = rcode, min(end - at, 0xFFFF)
        row["flags"] |= HAS_RCODE


@inline
def zeek_name(spans: np.ndarray) -> tuple[int, int]:
    """Return the span of the query name, preferring `original_query`, which keeps letter case."""
    return span(spans, ORIGINAL_NAME if has(spans, ORIGINAL_NAME) else NAME)
