"""Tells an analyst what the world knows of a domain: its tier, and the reason for it.

A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse zone.
"""

from dnsguard.config import Config
from dnsguard.core.names import name_from_text
from dnsguard.core.suffix_rules import PRIVATE_SUFFIXES
from dnsguard.core.tiers import REVERSE, TIERS, UNLISTED
from dnsguard.features.qname import NameParser
from dnsguard.features.zones import zone_holding
from dnsguard.jit.hashing import HashKey
from dnsguard.render.status import NO_RANKING_NOTE, TIER_TEXTS

PRIVATE_SUFFIX_NAMES = frozenset(map(name_from_text, PRIVATE_SUFFIXES))


class DomainTiers:
    def __init__(self, config: Config) -> None:
        self._has_ranking = config.popular_domains is not None
        self._parser = NameParser(HashKey.from_secret(b""), config.popular_domains)

    def tier(self, domain: bytes) -> int:
        return int(self._parser.parse_wire_names([domain])["tier"][0])

    def rank_text(self, domain: bytes) -> str | None:
        """Return where the ranking has a domain, as in "in the top million", or None.

        A name that nobody can register has a listed domain's tier, but no rank.
        """
        (row,) = self._parser.parse_wire_names([domain])
        can_be_owned = row["has_suffix"] and not zone_holding(domain, PRIVATE_SUFFIX_NAMES)
        is_ranked = self._has_ranking and can_be_owned and row["tier"] not in (UNLISTED, REVERSE)
        return TIER_TEXTS[TIERS[row["tier"]]] if is_ranked else None

    def sentence(self, domain: bytes) -> str:
        """Return a sentence that states a domain's tier."""
        if (tier := self.tier(domain)) == REVERSE:
            return "The domain is in a reverse zone."
        if not self._has_ranking:
            return NO_RANKING_NOTE
        if tier == UNLISTED:
            return "The domain is unlisted."
        if rank := self.rank_text(domain):
            return f"The domain is {rank}."
        return (
            f"Nobody can register the name, so it gets the room of one {TIER_TEXTS[TIERS[tier]]}."
        )
