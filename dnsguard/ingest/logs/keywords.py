"""Hash tables in which compiled code looks up keywords, such as DNS type and rcode names."""

from collections.abc import Mapping

import numpy as np

from dnsguard.core.batch import HAS_RCODE
from dnsguard.ingest.logs.text_fields import is_digit, read_number
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import byte, fold, load_part


@inline
def _digest(data: np.ndarray, at: int, end: int) -> int:
    """Return a non-zero hash of a word's length and its first and last seven bytes."""
    head = load_part(data, at, min(end - at, 7))
    tail = load_part(data, end - 7, 7) if end - at > 7 else 0
    return fold(head ^ 0x2545F4914F6CDD1D, tail + (end - at) ^ 0x5851F42D4C957F2D) | 1


@inline
def _find_slot(table: np.ndarray, digest: int) -> int:
    """Return the index of the slot that holds `digest`, or of the free slot where it belongs."""
    slot = digest >> 8 & len(table) - 2
    while table[slot] and table[slot] != digest:
        slot = slot + 2 & len(table) - 2
    return slot


def keyword_table(numbers: Mapping[str, int]) -> np.ndarray:
    """Build a hash table of (digest, number) pairs for `keyword_number`, at most a quarter full."""
    table = np.tile([0, -1], 4 << len(numbers).bit_length())
    for word, number in numbers.items():
        digest = _digest(np.frombuffer(word.encode() + bytes(8), np.uint8), 0, len(word))
        slot = _find_slot(table, digest)
        table[slot : slot + 2] = digest, number
    return table


@noinline
def keyword_number(table: np.ndarray, data: np.ndarray, at: int, end: int) -> int:
    """Return the table's number for the word in data[at:end], or -1 if the word is absent."""
    return int(table[_find_slot(table, _digest(data, at, end)) + 1]) if at < end else -1


def numbered(first: int, words: str) -> dict[str, int]:
    """Number space-separated words consecutively from `first`. Words joined by | share a number."""
    return {
        word: number
        for number, spellings in enumerate(words.split(), first)
        for word in spellings.split("|")
    }


# NSAPPT and CDSNKEY are Suricata 7's spellings, and EDNS is Zeek's.
_TYPES = keyword_table(
    numbered(0, "None A NS MD MF CNAME SOA MB MG MR NULL WKS PTR HINFO MINFO MX TXT RP AFSDB X25")
    | numbered(20, "ISDN RT NSAP NSAP-PTR|NSAP_PTR|NSAPPTR|NSAPPT SIG KEY PX GPOS AAAA LOC")
    | numbered(30, "NXT EID NIMLOC")
    | numbered(33, "SRV ATMA NAPTR KX CERT A6 DNAME SINK OPT|EDNS APL DS SSHFP IPSECKEY RRSIG")
    | numbered(47, "NSEC DNSKEY DHCID NSEC3 NSEC3PARAM TLSA SMIMEA")
    | numbered(55, "HIP NINFO RKEY TALINK CDS CDNSKEY|CDSNKEY OPENPGPKEY CSYNC ZONEMD SVCB HTTPS")
    | numbered(66, "DSYNC HHIT BRID")
    | numbered(99, "SPF UINFO UID GID UNSPEC NID L32 L64 LP EUI48 EUI64")
    | numbered(128, "NXNAME")
    | numbered(249, "TKEY TSIG IXFR AXFR MAILB MAILA ANY|* URI CAA AVC DOA AMTRELAY RESINFO WALLET")
    | numbered(32768, "TA DLV")
)
_RCODES = keyword_table(
    numbered(0, "NOERROR FORMERR SERVFAIL NXDOMAIN NOTIMP|NOTIMPL REFUSED YXDOMAIN YXRRSET NXRRSET")
    | numbered(9, "NOTAUTH NOTZONE")
    | numbered(16, "BADVERS|BADSIG BADKEY BADTIME BADMODE BADNAME BADALG BADTRUNC BADCOOKIE")
)


@noinline
def _mnemonic(table: np.ndarray, data: np.ndarray, at: int, end: int) -> int:
    """Return the 16-bit code for a type or rcode name, or -1.

    A word that is not in the table gives its trailing number, as in `TYPE99`, `type=99` or `99`.
    """
    number, digits = keyword_number(table, data, at, end), end
    if number < 0:
        while digits > at and is_digit(byte(data, digits - 1)):
            digits -= 1
        number = read_number(data, digits, end)
    return number if number < 2**16 else -1


@inline
def set_type(data: np.ndarray, at: int, end: int, row: np.void) -> None:
    """Set the row's query type from its name. An unknown type counts as two unknown bytes."""
    number = _mnemonic(_TYPES, data, at, end)
    row["type"] = max(number, 0)
    row["unknown_bytes"] = 2 if number < 0 else 0


@inline
def set_rcode(data: np.ndarray, at: int, end: int, row: np.void) -> None:
    """Set the row's response code from its name, if the name is recognised."""
    number = _mnemonic(_RCODES, data, at, end)
    if number >= 0:
        row["rcode"] = number
        row["flags"] |= HAS_RCODE
