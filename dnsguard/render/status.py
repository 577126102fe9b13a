"""Formats the status sentences that several commands and the daemon's log share."""

import time
from collections.abc import Mapping
from dataclasses import replace

from dnsguard.config import Config
from dnsguard.config.allowances import Allowance
from dnsguard.core.formatting import bytes_text
from dnsguard.core.names import name_text
from dnsguard.core.tiers import TIERS, TOP_10K, TOP_MILLION
from dnsguard.model.bounds import Bounds, bounds_of
from dnsguard.model.model import Model

NO_RANKING_NOTE = "`popular_domains` is null, so every domain gets the room of a popular one."
TIER_TEXTS = {
    "top-million": "in the top million",
    "top-10k": "in the top 10,000",
    "reverse": "in a reverse zone",
}
_RANKED_TIERS: tuple[str, ...] = TIERS[TOP_MILLION], TIERS[TOP_10K]


def site_bounds(model: Model, config: Config) -> Bounds:
    """Return a model's bounds under the site's setting of `popular_domains`."""
    bounds = bounds_of(model.for_ranking(config.popular_domains))
    if config.popular_domains is not None:
        return bounds
    # With no ranking no domain is unlisted, and only unlisted domains count towards rotation.
    tiers = {tier: bound for tier, bound in bounds.tiers.items() if tier not in _RANKED_TIERS}
    return replace(bounds, tiers=tiers, certain_rotation=None)


def tier_bounds_text(tiers: Mapping[str, float]) -> str:
    return ", ".join(f"{bytes_text(size)} {TIER_TEXTS[tier]}" for tier, size in tiers.items())


def status_line(model: Model, config: Config) -> str:
    """Return a sentence that names the active model and its leak bounds."""
    name = (
        "The starter's rules are" if model.learning.is_starter else f"Model {model.generation} is"
    )
    bounds, bound = site_bounds(model, config), "no leak bound"
    if bounds.leak:
        bound = f"a leak bound of {bytes_text(bounds.leak)} a day for "
        listed = {tier: size for tier, size in bounds.tiers.items() if tier in _RANKED_TIERS}
        if config.popular_domains is None:
            bound += "any new domain, as `popular_domains` is null"
        elif model.has_context:
            bound += f"a new, unlisted domain, {tier_bounds_text(listed)}"
        else:
            bound += "any new domain"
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
