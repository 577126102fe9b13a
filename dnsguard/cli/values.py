"""Times, domains and clients as people type them."""

from datetime import UTC, datetime
from typing import Any

import click


class Time(click.ParamType):
    """Epoch seconds, from ISO 8601. With no zone it is UTC, as in all that dnsguard prints."""

    name = "time"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        try:
            moment = datetime.fromisoformat(value.strip())
        except ValueError:
            self.fail(f"{value!r} is no time. Write it as 2026-01-31T14:30, in UTC or with a zone.")
        return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


class Key(click.ParamType):
    """A client's key from its address, or the key of a name's registered domain."""

    name = "domain|client"

    def convert(self, value: Any, param: Any, ctx: Any) -> bytes:
        from dnsguard.outputs.typed import key_from_text

        try:
            return key_from_text(value)
        except ValueError as error:
            self.fail(f"{error}.")
