"""Validates server addresses, so that a typo is refused before anything is sent."""

import ipaddress
import re
from urllib.parse import urlsplit

_HOST_NAME = re.compile(rb"(?=.{1,254}\Z)[\w-]+(\.[\w-]+)*\.?")


def is_host(text: str) -> bool:
    """Return whether the text is an IP address or a well-formed host name, with no DNS lookup."""
    try:
        if re.fullmatch(r"[\d.]+|.*:.*", text):  # The C library would read 10.0.1 as 10.0.0.1.
            ipaddress.ip_address(text)
            return True
        return bool(_HOST_NAME.fullmatch(text.encode("idna")))
    except ValueError:
        return False


def is_url(text: str, *schemes: str) -> bool:
    """Return whether the text is a URL with one of `schemes`, a valid host, and no invalid port."""
    try:
        url = urlsplit(text)
        return url.scheme in schemes and is_host(url.hostname or "") and url.port != 0
    except ValueError:
        return False
