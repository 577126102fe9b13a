"""Views: the kinds of key and the spans of time that traffic is added up over.

A key is a domain or a client. A view's reward is what the attacker gains from one window: the
product of some of its features, usually just its bytes.
"""

from dataclasses import dataclass

import numpy as np

from dnsguard.core.keys import KeyKind
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, WINDOW_SECONDS
from dnsguard.core.windows import FEATURES, Feature


@dataclass(frozen=True)
class View:
    """One way to aggregate traffic: by a kind of key, over windows of a fixed length."""

    name: str
    key: KeyKind
    seconds: int
    features: tuple[Feature, ...] = ("bytes",)
    reward: tuple[Feature, ...] = ("bytes",)  # The attacker gains the product of these features.
    # An incident is certain when a burst is this many bytes beyond the key's baseline limit.
    certain_burst: float | None = None

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.seconds <= 0 or self.seconds % WINDOW_SECONDS or DAY_SECONDS % self.seconds:
            raise ValueError(f"seconds must be a multiple of {WINDOW_SECONDS} that divides a day")
        if not self.reward or not set(self.reward) <= set(self.features):
            raise ValueError("reward must name one or more of the view's features")
        if self.is_of_new_names and self.seconds != WINDOW_SECONDS:
            raise ValueError(f"a view whose reward is new_bytes must have {WINDOW_SECONDS} seconds")
        if self.certain_burst is not None and (
            self.seconds != WINDOW_SECONDS or self.certain_burst <= 0
        ):
            raise ValueError(f"certain_burst must be positive, in a view of {WINDOW_SECONDS} s")

    @property
    def is_of_new_names(self) -> bool:
        """Return whether the view looks for a short theft, in the feature `new_bytes`."""
        return self.reward == ("new_bytes",)

    @property
    def measure(self) -> tuple[KeyKind, int, bool]:
        """Return what the view adds up. No two views of a model share this."""
        return self.key, self.seconds, self.is_of_new_names

    @property
    def reward_column(self) -> int | None:
        """Return the index in FEATURES of the reward, if it is one feature measured in bytes."""
        is_in_bytes = self.reward == ("bytes",) or self.is_of_new_names
        return FEATURES.index(self.reward[0]) if is_in_bytes else None

    @property
    def columns(self) -> list[int]:
        """Return the index in FEATURES of each of the view's features."""
        return [FEATURES.index(feature) for feature in self.features]

    def reward_of(self, features: np.ndarray) -> np.ndarray:
        """Return the attacker's gain from each row: the product of the reward features."""
        return features[:, [FEATURES.index(feature) for feature in self.reward]].prod(axis=1)


DEFAULT_VIEWS = (
    View(
        "domain-20s",
        "domain",
        WINDOW_SECONDS,
        features=("length", "entropy", "special", "bytes", "burst"),
        certain_burst=1500,
    ),
    View("domain-6h", "domain", 6 * HOUR_SECONDS),
    View("domain-24h", "domain", DAY_SECONDS),
    View("domain-new-names", "domain", WINDOW_SECONDS, ("new_bytes",), ("new_bytes",)),
    View("client-20s", "client", WINDOW_SECONDS, features=("bytes", "burst"), certain_burst=1500),
    View("client-6h", "client", 6 * HOUR_SECONDS),
    View("client-24h", "client", DAY_SECONDS),
    View("client-new-names", "client", WINDOW_SECONDS, ("new_bytes",), ("new_bytes",)),
)
