"""Sends events to standard output, a file, syslog or a webhook.

Each send function returns once the event is delivered, or raises OSError.
"""

import http.client
import os
import ssl
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from dnsguard.config import Outputs
from dnsguard.outputs import syslog

_TIMEOUT_SECONDS = 10
_PERMANENT_HTTP_ERRORS = (400, 413, 422)


class RejectedError(OSError):
    """The output is reachable but has permanently rejected this event, so a retry is useless."""


@dataclass(frozen=True)
class Destination:
    kind: str
    send: Callable[[str], None]


def destinations(outputs: Outputs) -> list[Destination]:
    """Return a destination for each output that the configuration enables."""
    sends = {"stdout": _to_stdout, "file": _to_file, "syslog": _to_syslog, "webhook": _to_webhook}
    return [
        Destination(kind, partial(_send, send, outputs))
        for kind, send in sends.items()
        if getattr(outputs, kind)
    ]


def _send(send: Callable[[Outputs, str], None], outputs: Outputs, line: str) -> None:
    """Call `send`, and turn any other kind of exception into an OSError."""
    try:
        send(outputs, line)
    except OSError:
        raise
    except Exception as error:  # The error's message is left out, as it could quote a token.
        raise OSError(f"the exchange failed with {type(error).__name__}") from None


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _to_stdout(_: Outputs, line: str) -> None:
    # Bypass Python's buffer: a blocked write would hold its lock, which is needed to exit.
    _write_all(sys.stdout.fileno(), line.encode())


def _to_file(outputs: Outputs, line: str) -> None:
    """Append an event to the file, first rotating the file if it would exceed `file_mib`.

    The file is opened anew for each event, so it may be moved or deleted at any time.
    """
    path = Path(outputs.file or "").expanduser()
    if path.is_file() and path.stat().st_size + len(line) > outputs.file_mib * 2**20:
        older = [path, *(Path(f"{path}.{n + 1}") for n in range(outputs.files_kept))]
        for newer, target in list(pairwise(older))[::-1]:
            if newer.exists():
                newer.replace(target)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o640)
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


def _to_syslog(outputs: Outputs, line: str) -> None:
    syslog.send(outputs, line, _TIMEOUT_SECONDS)


def _to_webhook(outputs: Outputs, line: str) -> None:
    """POST an event to the configured host only: no redirect is followed and no proxy is used."""
    url = urlsplit(outputs.webhook or "")
    connection = (
        http.client.HTTPSConnection(
            url.netloc, timeout=_TIMEOUT_SECONDS, context=ssl.create_default_context()
        )
        if url.scheme == "https"
        else http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
    )
    headers = {"Content-Type": "application/json", **dict(outputs.webhook_headers)}
    try:
        connection.request("POST", outputs.webhook_target, line.encode(), headers)
        status = connection.getresponse().status
    finally:
        connection.close()
    if not 200 <= status < 300:
        raise (RejectedError if status in _PERMANENT_HTTP_ERRORS else OSError)(
            f"HTTP status {status}"
        )
