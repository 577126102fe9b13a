"""Sends an event to syslog, over a Unix socket, UDP or TCP.

Syslog has no acknowledgements, so a failed delivery is inferred from socket errors and from a
connection that closes early.
"""

import json
import select
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from dnsguard.config import Outputs

_MAX_BYTES = 7900  # rsyslog cuts a message at 8,096 by default.
_DAEMON, _WARNING, _NOTICE = 3, 4, 5  # RFC 5424's facility and severities.
_PORT = 514
_CLOSE_WAIT_SECONDS, _REFUSAL_SECONDS = 1, 0.02


def send(outputs: Outputs, line: str, timeout: float) -> None:
    """Send one JSON event to the configured syslog target, or raise OSError."""
    event, target = json.loads(line), outputs.syslog or ""
    priority = 8 * _DAEMON + (_WARNING if event["event"]["kind"] == "alert" else _NOTICE)
    text, url = _shortened(line), urlsplit(target)
    if not url.scheme:  # A local syslog daemon expects RFC 3164, and adds the timestamp itself.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(timeout)
            sock.connect(target)
            sock.sendall(f"<{priority}>dnsguard: {text}".encode())
        return
    header = f"<{priority}>1 {event['@timestamp']} {socket.gethostname()} dnsguard - - -"
    message, server = f"{header} {text}\n".encode(), (url.hostname or "", url.port or _PORT)
    if url.scheme == "udp":
        _send_udp(server, message)
        return
    # RFC 6587 framing. The newline stays, so a receiver that only reads lines gets every event.
    if outputs.syslog_framing == "octet-counting":
        message = b"%d %s" % (len(message), message)
    _send_tcp(server, message, timeout, is_test=event["event"]["action"] == "test")


def _shortened(line: str) -> str:
    """Return the event's JSON, with evidence and domains dropped while it exceeds _MAX_BYTES.

    The attacker can make names long, and a message that the receiver truncates is not valid JSON.
    """
    event = json.loads(line)
    evidence = event["dnsguard"].get("evidence", {})
    for part in ("timeline", "names", "subtree"):
        if len(line) > _MAX_BYTES and evidence.pop(part, None):
            event["dnsguard"]["shortened"] = True
            line = json.dumps(event, separators=(",", ":"))
    while len(line) > _MAX_BYTES and len(domains := event["dnsguard"].get("domains", ())) > 1:
        event["dnsguard"] |= {"domains": domains[: len(domains) // 2], "shortened": True}
        line = json.dumps(event, separators=(",", ":"))
    return line.rstrip()


def _send_udp(server: tuple[str, int], message: bytes) -> None:
    """Send a datagram to each of the host's addresses in turn, until one does not refuse it.

    A refusal is an error, such as ICMP port unreachable, that arrives within _REFUSAL_SECONDS.
    """
    failure = OSError("the host has no address")
    for family, kind, *_, address in socket.getaddrinfo(*server, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as sock:
                sock.connect(address)
                sock.sendall(message)
                sock.settimeout(_REFUSAL_SECONDS)
                with suppress(TimeoutError):
                    sock.recv(1)
            return
        except OSError as error:
            failure = error
    raise failure


def _send_tcp(server: tuple[str, int], message: bytes, timeout: float, *, is_test: bool) -> None:
    """Send one message on a connection of its own, and wait briefly for the receiver to close."""
    # Connections are not reused, because a write seems to succeed even after the peer has gone.
    with socket.create_connection(server, timeout) as sock:
        sock.sendall(message)
        # A receiver refuses a frame by closing first. Only a test event can afford to wait and see.
        if is_test and select.select([sock], [], [], _CLOSE_WAIT_SECONDS)[0]:
            raise OSError("it hung up, so check syslog_framing, and that the port needs no TLS")
        # Waiting for the receiver to close keeps a backlog from overflowing its accept queue. A
        # receiver that closes with the message unread resets the connection, so `recv` raises.
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(_CLOSE_WAIT_SECONDS)
        with suppress(TimeoutError):
            sock.recv(1)
