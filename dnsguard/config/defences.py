"""The settings that keep an attacker from poisoning the model."""

from dataclasses import dataclass

from dnsguard.model.views import View


@dataclass(frozen=True)
class Defences:
    """The defences against model poisoning. docs/learning.md explains each one."""

    fixed_baselines: bool = True
    client_share: float | None = 0.05
    promotion_test: bool = True
    screen: bool = False

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        if self.client_share is not None and not 0 < self.client_share <= 1:
            raise ValueError("client_share must be above 0 and at most 1, or null")
