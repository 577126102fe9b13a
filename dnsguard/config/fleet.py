"""The `fleet` section: how forwarders and their detector connect to NATS."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from dnsguard.config.addresses import is_url
from dnsguard.model.views import View

SENSOR_NAME = re.compile(r"(?=.{1,64}\Z)[\w-]+(\.[\w-]+)*", re.ASCII)
_NATS_PORT = 4222


@dataclass(frozen=True)
class Fleet:
    server: str | None = field(default=None, repr=False)
    credentials: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    wait_seconds: float = 10
    sensor: str | None = None
    spool: str | None = None
    spool_mib: float = 1024

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        self.redacted_servers()
        if self.sensor is not None and not SENSOR_NAME.fullmatch(self.sensor):
            raise ValueError("sensor must be up to 64 letters, digits, - and _, with dots between")
        if not 5 <= self.wait_seconds <= 3600:
            raise ValueError("wait_seconds must be from 5 to 3600")
        if self.spool_mib < 1:
            raise ValueError("spool_mib must be at least 1")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")

    def servers(self) -> list[str]:
        return [url.strip() for url in self.server.split(",")] if self.server else []

    def redacted_servers(self) -> str:
        """Return the server URLs without credentials, joined by commas, for use in messages."""
        return ",".join(map(without_credentials, self.servers()))


def without_credentials(url: str) -> str:
    """Return a NATS URL as scheme://host:port, or raise ValueError if the URL is invalid.

    The error never quotes the URL, since any part of a malformed URL could be a password.
    """
    if is_url(url, "nats", "tls"):
        parts = urlsplit(url)
        if parts.path in ("", "/") and not parts.query and not parts.fragment:
            host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
            return f"{parts.scheme}://{host}:{parts.port or _NATS_PORT}"
    raise ValueError(
        "the NATS server must be nats://HOST:PORT or tls://HOST:PORT, "
        "with %-escapes for any , / ? or # in a password"
    )
