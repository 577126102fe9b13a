"""Find the marks that show that two domains belong to one tool or one sweep.

Two domains are kin if they have a mark in common. Behind an address that many hosts share, only kin
are merged into one incident.
"""

from dnsguard.core.names import labels_of, wire_name

# Ordinary host names, such as `autodiscover`, recur under unrelated domains, and are shorter.
_MIN_DATA_BYTES, _MIN_LABEL_BYTES = 14, 16
_PREFIX_BYTES = 8
_MIN_DISTINCT_BYTES = 5  # Padding and a counter's leading zeros are no mark.
# Reverse zones are neighbours within an IPv4 /16 or an IPv6 /32, which take this many labels.
_NEIGHBOURHOOD_LABELS: dict[tuple[bytes, ...], int] = {
    (b"in-addr", b"arpa"): 4,
    (b"ip6", b"arpa"): 10,
}


def kinship_marks(domain: bytes, name: bytes) -> list[bytes]:
    """Return the marks of a query name under a domain. Both are in wire format.

    The marks are the name's first bytes and its long labels, or the network around a reverse zone.
    """
    zone = labels_of(domain)
    if count := _NEIGHBOURHOOD_LABELS.get(tuple(zone[-2:])):
        return [b"zone " + wire_name(zone[-count:])]
    labels = labels_of(name.lower()[: max(len(name) - len(domain), 0)])
    if len(data := b".".join(labels)) < _MIN_DATA_BYTES or data.startswith(b"_"):
        return []
    marks = [data[:_PREFIX_BYTES], *(x for x in labels if len(x) >= _MIN_LABEL_BYTES)]
    return [mark for mark in marks if len(set(mark)) >= _MIN_DISTINCT_BYTES]
