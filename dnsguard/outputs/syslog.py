"""Sending an event to syslog. It acknowledges nothing, so every sign of a refusal is looked for."""

import json
import select
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from dnsguard.config import Outputs

_MAX_BYTES = 7900  # rsyslog cuts a message at 8,096 by default.
_DAEMON, _WARNING, _NOTICE = 3, 4, 5  # RFC 5424's facility and severities.
_PORT = 514
_HANG_UP_SECONDS, _REFUSAL_SECONDS = 1, 0.02


def send(outputs: Outputs, line: str, timeout: float) -> None:
    event, target = json.loads(line), outputs.syslog or ""
    priority = 8 * _DAEMON + (_WARNING if event["event"]["kind"] == "alert" else _NOTICE)
    text, url = _within_limit(line), urlsplit(target)
    if not url.scheme:  # A local socket takes the older form, and adds the time itself.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(timeout)
            link.connect(target)
            link.sendall(f"<{priority}>dnsguard: {text}".encode())
        return
    head = f"<{priority}>1 {event['@timestamp']} {socket.gethostname()} dnsguard - - -"
    message, server = f"{head} {text}\n".encode(), (url.hostname or "", url.port or _PORT)
    if url.scheme == "udp":
        _over_udp(server, message)
        return
    # RFC 6587. The newline stays, so a receiver that only reads lines still gets every event.
    if outputs.syslog_framing == "octet-counting":
        message = b"%d %s" % (len(message), message)
    _over_tcp(server, message, timeout, is_test=event["event"]["action"] == "test")


def _within_limit(line: str) -> str:
    """Still whole JSON: the attacker can make names long, and so could cut the rest off."""
    event = json.loads(line)
    facts = event["dnsguard"].get("evidence", {})
    for part in ("timeline", "names", "subtree"):
        if len(line) > _MAX_BYTES and facts.pop(part, None):
            event["dnsguard"]["shortened"] = True
            line = json.dumps(event, separators=(",", ":"))
    return line.rstrip()


def _over_udp(server: tuple[str, int], message: bytes) -> None:
    """Each of the host's addresses is tried in turn, until one does not refuse it at once."""
    failure = OSError("the host has no address")
    for family, kind, *_, address in socket.getaddrinfo(*server, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as link:
                link.connect(address)
                link.sendall(message)
                link.settimeout(_REFUSAL_SECONDS)
                with suppress(TimeoutError):
                    link.recv(1)
            return
        except OSError as error:
            failure = error
    raise failure


def _over_tcp(server: tuple[str, int], message: bytes, timeout: float, *, is_test: bool) -> None:
    # A new connection each time, since a write to one whose peer has gone seems to succeed.
    with socket.create_connection(server, timeout) as link:
        link.sendall(message)
        # Hanging up is how a receiver refuses a frame. Only a test can afford the wait for that.
        if is_test and select.select([link], [], [], _HANG_UP_SECONDS)[0]:
            raise OSError("it hung up, so check syslog_framing, and that the port needs no TLS")
        # Waiting for its close keeps a backlog from overflowing the receiver's accept queue. If it
        # closes with the message unread, the connection is reset, and that raises an error here.
        link.shutdown(socket.SHUT_WR)
        link.settimeout(_HANG_UP_SECONDS)
        with suppress(TimeoutError):
            link.recv(1)
