"""Parses the times, domains and client addresses that are given on the command line."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import click


class Time(click.ParamType):
    """Parses epoch seconds or ISO 8601 into epoch seconds. A time with no zone is in UTC."""

    name = "time"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        if re.fullmatch(r"\d{9,10}(\.\d*)?", value.strip()):  # The form that `queries` prints.
            return int(float(value))
        try:
            moment = datetime.fromisoformat(value.strip())
        except ValueError:
            self.fail(f"{value!r} is no time. Write it as 2026-01-31T14:30, in UTC or with a zone.")
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


class Key(click.ParamType):
    """Parses an address into a client key, or a name into the key of its registered domain.

    With `keeps_whole_name`, the key holds the whole name instead of the registered domain.
    """

    name = "domain|client"

    def __init__(self, *, keeps_whole_name: bool = False) -> None:
        self._keeps_whole_name = keeps_whole_name

    def convert(self, value: Any, param: Any, ctx: Any) -> bytes:
        """Return a client's key for an IP address, and otherwise a domain's key.

        A name is cut to its registered domain, unless `keeps_whole_name` was given.
        """
        from dnsguard.core.addresses import address_from_words, address_words
        from dnsguard.core.keys import client_key, domain_key
        from dnsguard.core.names import name_from_text
        from dnsguard.features.qname import registered_domain

        with suppress(ValueError):
            return client_key(address_from_words(*address_words(value.strip())))
        try:
            name = name_from_text(value)
        except ValueError as error:
            self.fail(f"{error}.")
        return domain_key(name if self._keeps_whole_name else registered_domain(name))
