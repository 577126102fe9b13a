"""The `outputs` section: where the daemon sends its events.

No error message in this module quotes a value, since a value could hold a token.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from dnsguard.config.addresses import is_url
from dnsguard.model.views import View

_SOCKET_PATH = re.compile(rb"/[^\0]{1,106}")  # Linux limits a socket's path to 107 bytes.
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # RFC 9110, section 5.
_HEADER_VALUE = re.compile(r"[\t -~\x80-\xff]*")
_REQUEST_TARGET = re.compile(r"[!-~]*")


@dataclass(frozen=True)
class Outputs:
    stdout: bool = True
    file: str | None = None
    file_mib: float = 100
    files_kept: int = 5
    syslog: str | None = None
    syslog_framing: Literal["octet-counting", "newline"] = "octet-counting"
    webhook: str | None = field(default=None, repr=False)
    webhook_headers: dict[str, str] = field(default_factory=dict, repr=False)

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        if self.file_mib <= 0 or not 1 <= self.files_kept <= 1000:
            raise ValueError("file_mib must be above 0, and files_kept from 1 to 1000")
        if self.file and not _is_path(self.file):
            raise ValueError("file must be a path, and any ~USER in it a user of this host")
        if self.syslog and not (
            _SOCKET_PATH.fullmatch(self.syslog.encode()) or _is_server(self.syslog, "tcp", "udp")
        ):
            raise ValueError("syslog must be a socket's path, tcp://HOST:PORT or udp://HOST:PORT")
        if self.webhook and not _is_server(self.webhook, "http", "https"):
            raise ValueError("webhook must be an http(s) address, with any password in a header")
        if not _REQUEST_TARGET.fullmatch(self.webhook_target):
            raise ValueError("webhook must have %-escapes for spaces and for all that is not ASCII")
        for number, (name, value) in enumerate(self.webhook_headers.items(), 1):
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise ValueError(
                    f"header {number} of webhook_headers must be `Name: value`, "
                    "in ASCII and with no line break"
                )

    @property
    def webhook_target(self) -> str:
        """The webhook URL's path and query, as they appear in an HTTP request line."""
        url = urlsplit(self.webhook or "")
        return (url.path or "/") + f"?{url.query}" * bool(url.query)


def _is_path(text: str) -> bool:
    try:
        return "\0" not in str(Path(text).expanduser())
    except (RuntimeError, ValueError):
        return False


def _is_server(text: str, *schemes: str) -> bool:
    """Return whether the text is a valid URL with one of `schemes` and no user or password."""
    return is_url(text, *schemes) and "@" not in urlsplit(text).netloc
