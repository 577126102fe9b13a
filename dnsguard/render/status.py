"""Formats the status sentences that several commands and the daemon's log share."""

import time

from dnsguard.config.allowances import Allowance
from dnsguard.core.formatting import bytes_text
from dnsguard.core.names import name_text
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import Model


def status_line(model: Model) -> str:
    """Return a sentence that names the active model and its leak bound."""
    name = (
        "The starter's rules are" if model.learning.is_starter else f"Model {model.generation} is"
    )
    leak = bounds_of(model).leak
    bound = f"a leak bound of {bytes_text(leak)} a day" if leak else "no leak bound"
    learning = ", still learning" if model.learning.is_learning else ""
    return f"{name} active{learning}, with {bound} (see `dnsguard model show`)."


def allowance_text(allowance: Allowance) -> str:
    """Describe an allowance and how many bytes a day it adds to what can leak."""
    suffix = name_text(allowance.name()) or "any domain"
    if allowance.ends_at() <= time.time():
        return f"The allowance for {suffix} expired with {allowance.expires}, and costs nothing."
    return (
        f"The allowance for {suffix} adds {bytes_text(allowance.daily_bytes())} a day to what can "
        f"leak under it, from {', '.join(allowance.clients) or 'any client'}"
        f"{f', until {allowance.expires}' if allowance.expires else ''}: {allowance.reason!a}."
    )


def case_randomisation_note(sources: int) -> str:
    """Explain how letter case is charged for the `sources` clients that use 0x20 randomisation."""
    return (
        f"Sources that randomise letter case (0x20): {sources:,}. Their case "
        "counts towards their own bound as clients, not towards any domain's."
    )
