"""The zones whose names are meant to stay inside the site."""

from collections.abc import Container, Sequence

from dnsguard.core.names import labels_of, name_from_text, wire_name

# A resolver answers for these itself (RFC 6303 and RFC 7793), and nobody outside can hold them.
_PRIVATE_REVERSE_ZONES = (
    *(f"{zone}.in-addr.arpa" for zone in ("0", "10", "127", "254.169", "168.192")),
    *(f"{zone}.in-addr.arpa" for zone in ("2.0.192", "100.51.198", "113.0.203", "255.255.255.255")),
    *(f"{second}.172.in-addr.arpa" for second in range(16, 32)),
    *(f"{second}.100.in-addr.arpa" for second in range(64, 128)),
    *(f"{last}.{'0.' * 31}ip6.arpa" for last in "01"),
    *(f"{zone}.ip6.arpa" for zone in ("d.f", "8.e.f", "9.e.f", "a.e.f", "b.e.f")),
    "8.b.d.0.1.0.0.2.ip6.arpa",
)


def local_zone_names(configured: Sequence[str]) -> list[bytes]:
    """Return the zones that cost nothing when they are asked of a resolver, as wire names."""
    return [name_from_text(zone) for zone in (*_PRIVATE_REVERSE_ZONES, *configured)]


def zone_holding(name: bytes, zones: Container[bytes]) -> bytes | None:
    """Return the widest of the zones that a lower-cased name is in, or None."""
    labels = labels_of(name)
    suffixes = (wire_name(labels[start:]) for start in reversed(range(len(labels))))
    return next((suffix for suffix in suffixes if suffix in zones), None)
