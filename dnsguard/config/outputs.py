"""Where the daemon's events go."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from dnsguard.model import View


@dataclass(frozen=True)
class Outputs:
    stdout: bool = True
    file: str | None = None
    file_mib: float = 100
    files_kept: int = 5
    syslog: str | None = None
    webhook: str | None = None
    webhook_headers: dict[str, str] = field(default_factory=dict)

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        if self.file_mib <= 0 or not 1 <= self.files_kept <= 1000:
            raise ValueError("file_mib must be above 0, and files_kept from 1 to 1000")
        if self.syslog and not (self.syslog.startswith("/") or _is_url(self.syslog, "tcp", "udp")):
            raise ValueError("syslog must be a socket's path, tcp://HOST:PORT or udp://HOST:PORT")
        if self.webhook and not _is_url(self.webhook, "http", "https"):
            raise ValueError("webhook must be an http(s) address, with any password in a header")


def _is_url(text: str, *schemes: str) -> bool:
    try:
        url = urlsplit(text)
        return bool(url.scheme in schemes and url.hostname and url.port != 0 and not url.username)
    except ValueError:
        return False
