"""Explain to the operator why an input gave no queries, or few."""

from dnsguard.errors import InputError
from dnsguard.ingest.stats import ParseStats

FORMATS = (
    "Give a pcap, a pcapng, dnstap, or a log of Zeek, Suricata, BIND, Unbound, dnsmasq or CoreDNS, "
    "plain or compressed (gz, bz2, xz, zst)."
)
BECAME_UNREADABLE = (
    "Its queries stopped while its other records went on, so those count as lost. Has its format "
    "changed, or was the logging of queries turned off?"
)
_HINTS = {
    "unknown_link_type": "Capture on an Ethernet, loopback, `any` or bare IP interface.",
    "cut_short": "The packets are cut short: capture with a snap length of 0.",
    "no_time": "The records have no usable times. BIND needs `print-time`; take CoreDNS's or other "
    "lines from syslog, `journalctl -o short-iso-precise` or `docker logs --timestamps`.",
    "no_name": "The records have no names. CoreDNS needs `full` on its dnstap line.",
    "malformed": "The records are not as their format has them. Has their writer changed?",
    "too_long": "The lines are longer than the limit of 1 MiB.",
    "fragment": "It holds only pieces of packets: capture with no filter on ports.",
    "tcp_overhead": "Its TCP connections hold no whole query.",
    "response": "It holds only responses: capture the traffic towards the server too.",
    "other_traffic": "If DNS runs on another port here, set `ports` in the configuration.",
    "other_line": "If it is a resolver's log, turn on its logging of queries.",
}
# These reasons are common in healthy input, so they are blamed only if no other reason occurs.
_ORDINARY = ("response", "other_line", "tcp_overhead", "duplicate", "forwarded")


def likely_cause(stats: ParseStats) -> str:
    """Return the reason for skipping records that best explains the lack of queries."""
    skipped = stats.skipped()
    return max(skipped, key=lambda why: min(skipped[why], 0.5 if why in _ORDINARY else 2**63))


def hint(stats: ParseStats) -> str:
    """Return advice on how to fix an input that gave no queries."""
    return _HINTS.get(likely_cause(stats), FORMATS) if stats.read else "Check that the capture ran."


def unreadable(name: str, error: OSError) -> InputError:
    """Return the error to raise for a file that the operating system cannot read."""
    return InputError(
        f"Cannot read {name!r}: {error.strerror}. Check the path and its permissions."
    )
