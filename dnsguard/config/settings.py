"""The top-level configuration keys, with their defaults and their limits."""

import ipaddress
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import tzinfo
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dnsguard.config.addresses import is_host
from dnsguard.config.allowances import MAX_ALLOWANCES, Allowance
from dnsguard.config.defences import Defences
from dnsguard.config.fleet import Fleet
from dnsguard.config.outputs import Outputs
from dnsguard.core.addresses import Network, address_text
from dnsguard.core.keys import KEY_KINDS
from dnsguard.core.names import name_from_text, name_text
from dnsguard.core.suffix_rules import has_many_owners
from dnsguard.core.times import DAY_SECONDS
from dnsguard.model.model import Draw
from dnsguard.model.views import DEFAULT_VIEWS, View

EVERY_INTERFACE = "any"
PACKAGED_RANKING = "tranco"
MAX_LOCAL_ZONES = 1000
MIN_LEARNING_HOURS = 18  # Baselines from a night alone say nothing of a working day.
NEED_RESTART = (
    *("interface", "follow", "dnstap", "ports", "timezone", "ring_mib", "state", "metrics"),
    *("pseudonyms", "fleet"),
)
_TRAINING_KEYS = (
    *("incidents_per_day", "phi", "learning_hours", "draw", "baseline_multiple", "cover_ratio"),
    *("views", "history_days", "defences", "popular_domains"),
)
_PRIVATE_NETWORKS = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    *("127.0.0.0/8", "169.254.0.0/16", "::1/128", "fc00::/7", "fe80::/10"),
)


@dataclass(frozen=True)
class Config:
    incidents_per_day: float | None = 5
    phi: float = 0.05
    learning_hours: float = 168
    draw: Draw = "day"
    baseline_multiple: float | None = 3
    cover_ratio: float = 10
    views: tuple[View, ...] = DEFAULT_VIEWS
    ports: tuple[int, ...] = (53,)
    resolvers: tuple[str, ...] = _PRIVATE_NETWORKS
    local_zones: tuple[str, ...] = ()
    popular_domains: str | None = PACKAGED_RANKING
    timezone: str | None = None
    interface: str | tuple[str, ...] | None = None
    follow: str | tuple[str, ...] | None = None
    dnstap: str | tuple[str, ...] | None = None
    ring_mib: int = 64
    state: str | None = None
    metrics: str | None = "127.0.0.1:9853"
    retrain_seconds: float = DAY_SECONDS
    retrain_timeout_seconds: float = 1800
    history_days: float = 7
    defences: Defences = Defences()  # noqa: RUF009
    allowances: tuple[Allowance, ...] = ()
    roles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=Outputs)
    evidence_days: float = 30
    state_mib: float = 4096
    pseudonyms: bool = False
    fleet: Fleet = field(default_factory=Fleet)

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        if not 0 < self.phi <= 1:
            raise ValueError("phi must be above 0 and at most 1")
        for key in ("incidents_per_day", "retrain_seconds", "retrain_timeout_seconds"):
            if getattr(self, key) is not None and getattr(self, key) <= 0:
                raise ValueError(f"{key} must be above 0")
        for key in (
            "baseline_multiple",
            "cover_ratio",
            "history_days",
            "ring_mib",
            "evidence_days",
            "state_mib",
        ):
            if getattr(self, key) is not None and getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 1")
        if self.learning_hours < MIN_LEARNING_HOURS:
            raise ValueError(f"learning_hours must be at least {MIN_LEARNING_HOURS}")
        if self.ring_mib > 2048:
            raise ValueError("ring_mib must be at most 2048")
        if not 1 <= len(self.ports) <= 16 or not all(0 < port < 2**16 for port in self.ports):
            raise ValueError("ports must list 1 to 16 numbers from 1 to 65535")
        self._check_views()
        self._check_allowances()
        self._check_local_zones()
        if self.popular_domains == "":
            raise ValueError(f"popular_domains must be {PACKAGED_RANKING}, a file or null")
        try:
            self.resolver_networks()
        except ValueError as error:
            raise ValueError(f"resolvers must list addresses or networks: {error}") from None
        self.metrics_address()
        self.dnstap_addresses()
        self.zone()

    def _check_views(self) -> None:
        names = {v.name for v in self.views}
        spans = {v.measure for v in self.views}
        if not 0 < len(self.views) == len(names) == len(spans) <= 16:
            raise ValueError(
                "views must list 1 to 16 that differ in name, and in key, seconds or reward"
            )
        of_totals = [v for v in self.views if not v.is_of_new_names]
        if any(len({v.reward for v in of_totals if v.key == key}) > 1 for key in KEY_KINDS):
            raise ValueError("views with the same key must have the same reward")

    def _check_local_zones(self) -> None:
        """Raise ValueError if the zones are too many, or one is malformed or has many owners."""
        if len(self.local_zones) > MAX_LOCAL_ZONES:
            raise ValueError(f"local_zones must list at most {MAX_LOCAL_ZONES:,}")
        try:
            zones = list(map(name_from_text, self.local_zones))
        except ValueError as error:
            raise ValueError(f"local_zones must list domain names: {error}") from None
        if not all(zones):
            raise ValueError("local_zones must not list the root, which holds every name")
        if public := next(filter(has_many_owners, zones), None):
            raise ValueError(
                f"local_zones must not list {name_text(public)}: it is a public suffix, so "
                "anyone's domain under it would be exempt. List the site's own zone below it"
            )

    def _check_allowances(self) -> None:
        if len(self.allowances) > MAX_ALLOWANCES:
            raise ValueError(f"allowances must list at most {MAX_ALLOWANCES:,}")
        try:
            self.networks_of(list(self.roles))
            self.networks_of([client for each in self.allowances for client in each.clients])
        except ValueError as error:
            raise ValueError(f"a client must be an address, a network or a role: {error}") from None
        if empty := [role for role, networks in self.roles.items() if not networks]:
            raise ValueError(f"the role {empty[0]!r} lists no address")

    def networks_of(self, clients: Sequence[str]) -> list[Network]:
        """Return the networks for a list of addresses, networks and roles, expanding each role."""
        return [ipaddress.ip_network(n) for c in clients for n in self.roles.get(c, (c,))]

    def role_of(self, address: bytes) -> str | None:
        """Return the role with the longest prefix that contains the address, or None."""
        client = ipaddress.ip_address(address_text(address))
        matches = (
            (n.prefixlen, r) for r in self.roles for n in self.networks_of([r]) if client in n
        )
        return max(matches, default=(0, None))[1]

    def training_settings(self) -> dict[str, Any]:
        """Return the settings that affect training.

        The retrain worker gets only these settings, because the others may hold passwords.
        """
        return {key: value for key, value in asdict(self).items() if key in _TRAINING_KEYS}

    @property
    def state_folder(self) -> Path | None:
        return Path(self.state).expanduser() if self.state else None

    def resolver_networks(self) -> list[Network]:
        return [ipaddress.ip_network(network) for network in self.resolvers]

    def zone(self) -> tzinfo | None:
        if self.timezone is None:
            return None
        from zoneinfo import ZoneInfo

        try:
            return ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(
                f"timezone must be a name such as Europe/Prague or UTC, not {self.timezone!r}"
            ) from None

    def interfaces(self) -> list[str]:
        """Return the interfaces to capture on: "any" if no source at all is configured."""
        has_other = self.follow or self.dnstap or self.fleet.server
        return _as_list(self.interface or (None if has_other else EVERY_INTERFACE))

    def has_exclusive_source(self) -> bool:
        """Return whether a source (dnstap or a fleet) can have only one reader at a time.

        A second reader would take such a source away from a running daemon.
        """
        return bool(self.dnstap or self.fleet.server)

    def followed_logs(self) -> list[Path]:
        """Return the absolute paths of the logs to tail, without duplicates."""
        return list(
            dict.fromkeys(Path(log).expanduser().absolute() for log in _as_list(self.follow))
        )

    def dnstap_addresses(self) -> list[Path | tuple[str, int]]:
        return [_socket_address(text) for text in _as_list(self.dnstap)]

    def metrics_address(self) -> tuple[str, int] | None:
        if self.metrics is None:
            return None
        return _host_and_port(self.metrics, "metrics must be HOST:PORT, such as 127.0.0.1:9853")


def _as_list(value: str | tuple[str, ...] | None) -> list[str]:
    """Return a setting that takes one string or several as a list without duplicates."""
    return [value] if isinstance(value, str) else list(dict.fromkeys(value or ()))


def _socket_address(text: str) -> Path | tuple[str, int]:
    """Parse a dnstap address as the path of a Unix socket, or as a TCP host and port."""
    if "://" not in text and ("/" in text or not (":" in text or text.isdigit())):
        return Path(text).expanduser()
    return _host_and_port(text, "dnstap must be a socket's path, or HOST:PORT")


def _host_and_port(text: str, requirement: str) -> tuple[str, int]:
    """Parse HOST:PORT, or raise a ValueError whose message starts with `requirement`."""
    try:
        address = urlsplit(f"//{text}")
        if address.hostname and is_host(address.hostname) and address.port:
            return address.hostname, address.port
    except ValueError:
        pass
    raise ValueError(f"{requirement}, not {text!r}")
