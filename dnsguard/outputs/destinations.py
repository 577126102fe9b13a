"""Where events go. A send returns once the event is delivered, or raises OSError."""

import http.client
import json
import os
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from dnsguard.config import Outputs
from dnsguard.store.files import give_to_folders_owner

_TIMEOUT_SECONDS = 10
_SYSLOG_BYTES = 7900  # rsyslog cuts a message at 8,096 by default.
_DAEMON, _WARNING, _NOTICE = 3, 4, 5  # RFC 5424's facility and severities.
_NEVER_ACCEPTED = (400, 413, 422)


class RejectedError(OSError):
    """The output is up, and will never take this event."""


@dataclass(frozen=True)
class Destination:
    kind: str
    send: Callable[[str], None]


def destinations(outputs: Outputs) -> list[Destination]:
    sends = {"stdout": _to_stdout, "file": _to_file, "syslog": _to_syslog, "webhook": _to_webhook}
    return [
        Destination(kind, partial(send, outputs))
        for kind, send in sends.items()
        if getattr(outputs, kind)
    ]


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _to_stdout(_: Outputs, line: str) -> None:
    _write_all(sys.stdout.fileno(), line.encode())  # Past the buffer, whose lock an exit needs.


def _to_file(outputs: Outputs, line: str) -> None:
    """It is opened for each event, so it may be moved or deleted at any time."""
    path = Path(outputs.file or "").expanduser()
    if path.is_file() and path.stat().st_size + len(line) > outputs.file_mib * 2**20:
        older = [path, *(Path(f"{path}.{n + 1}") for n in range(outputs.files_kept))]
        for newer, target in list(pairwise(older))[::-1]:
            if newer.exists():
                newer.replace(target)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o640)
        give_to_folders_owner(descriptor, path)
    except FileExistsError:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    size = os.fstat(descriptor).st_size
    try:
        _write_all(descriptor, line.encode())
    except OSError:
        os.ftruncate(descriptor, size)  # A full disk must not leave half a line.
        raise
    finally:
        os.close(descriptor)


def _within_syslog_limit(line: str) -> str:
    """Still whole JSON: the attacker can make names long, and so could cut the rest off."""
    event = json.loads(line)
    facts = event["dnsguard"].get("evidence", {})
    for part in ("timeline", "names", "subtree"):
        if len(line) > _SYSLOG_BYTES and facts.pop(part, None):
            event["dnsguard"]["shortened"] = True
            line = json.dumps(event, separators=(",", ":"))
    return line.rstrip()


def _to_syslog(outputs: Outputs, line: str) -> None:
    event, target = json.loads(line), outputs.syslog or ""
    priority = 8 * _DAEMON + (_WARNING if event["event"]["kind"] == "alert" else _NOTICE)
    text, address = _within_syslog_limit(line), urlsplit(target)
    if not address.scheme:  # A local socket takes the older form, and adds the time itself.
        family, kind, where = socket.AF_UNIX, socket.SOCK_DGRAM, target
        data = f"<{priority}>dnsguard: {text}"
    else:
        kind = socket.SOCK_STREAM if address.scheme == "tcp" else socket.SOCK_DGRAM
        family, *_, where = socket.getaddrinfo(address.hostname, address.port or 514, type=kind)[0]  # type: ignore[assignment]
        data = f"<{priority}>1 {event['@timestamp']} {socket.gethostname()} dnsguard - - - {text}\n"
    # A new connection each time, since a write to one whose peer has gone seems to succeed.
    with socket.socket(family, kind) as link:
        link.settimeout(_TIMEOUT_SECONDS)
        link.connect(where)
        link.sendall(data.encode())
        link.settimeout(0.02)
        if address.scheme == "udp":  # All that UDP can tell is a refusal that comes back at once.
            with suppress(TimeoutError):
                link.recv(1)
        elif address.scheme == "tcp":
            # Let it hang up first. A backlog would overflow its accept queue, for a second a time.
            with suppress(OSError):
                link.shutdown(socket.SHUT_WR)
                link.recv(1)


def _to_webhook(outputs: Outputs, line: str) -> None:
    """It follows no redirect and no proxy: only the configured host is called."""
    url = urlsplit(outputs.webhook or "")
    link = (
        http.client.HTTPSConnection(
            url.netloc, timeout=_TIMEOUT_SECONDS, context=ssl.create_default_context()
        )
        if url.scheme == "https"
        else http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    )
    headers = {"Content-Type": "application/json", **dict(outputs.webhook_headers)}
    try:
        link.request(
            "POST", (url.path or "/") + f"?{url.query}" * bool(url.query), line.encode(), headers
        )
        status = link.getresponse().status
    except (http.client.HTTPException, ValueError) as error:  # Its words could quote a token.
        raise OSError(f"no HTTP exchange ({type(error).__name__})") from None
    finally:
        link.close()
    if not 200 <= status < 300:
        raise (RejectedError if status in _NEVER_ACCEPTED else OSError)(f"HTTP status {status}")
