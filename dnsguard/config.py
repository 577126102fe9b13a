"""The configuration. `configs/dnsguard.yaml` explains each key."""

import difflib
import ipaddress
import json
import re
from dataclasses import dataclass, fields
from datetime import tzinfo
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dnsguard.errors import InputError
from dnsguard.model import Defences, Draw, View
from dnsguard.records import DAY_SECONDS, HOUR_SECONDS, KEY_KINDS, WINDOW_SECONDS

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
    View("client-20s", "client", WINDOW_SECONDS, features=("bytes", "burst"), certain_burst=1500),
    View("client-6h", "client", 6 * HOUR_SECONDS),
    View("client-24h", "client", DAY_SECONDS),
)
EVERY_INTERFACE = "any"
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

    __pydantic_config__ = View.__pydantic_config__

    def __post_init__(self) -> None:
        if not 0 < self.phi <= 1:
            raise ValueError("phi must be above 0 and at most 1")
        for key in (
            "incidents_per_day",
            "learning_hours",
            "retrain_seconds",
            "retrain_timeout_seconds",
        ):
            if getattr(self, key) is not None and getattr(self, key) <= 0:
                raise ValueError(f"{key} must be above 0")
        for key in ("baseline_multiple", "cover_ratio", "history_days", "ring_mib"):
            if getattr(self, key) is not None and getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 1")
        if self.ring_mib > 2048:
            raise ValueError("ring_mib must be at most 2048")
        if not 1 <= len(self.ports) <= 16 or not all(0 < port < 2**16 for port in self.ports):
            raise ValueError("ports must list 1 to 16 numbers from 1 to 65535")
        self._check_views()
        try:
            self.resolver_networks()
        except ValueError as error:
            raise ValueError(f"resolvers must list addresses or networks: {error}") from None
        self.metrics_address()
        self.dnstap_addresses()
        self.zone()

    def _check_views(self) -> None:
        names, spans = {v.name for v in self.views}, {(v.key, v.seconds) for v in self.views}
        if not 0 < len(self.views) == len(names) == len(spans) <= 16:
            raise ValueError("views must list 1 to 16 that differ in name, and in key or seconds")
        if any(len({v.reward for v in self.views if v.key == key}) > 1 for key in KEY_KINDS):
            raise ValueError("views with the same key must have the same reward")

    @property
    def state_folder(self) -> Path | None:
        return Path(self.state).expanduser() if self.state else None

    def resolver_networks(self) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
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
        """With no source at all, every interface."""
        return _listed(self.interface or (None if self.follow or self.dnstap else EVERY_INTERFACE))

    def followed_logs(self) -> list[Path]:
        return list(
            dict.fromkeys(Path(log).expanduser().absolute() for log in _listed(self.follow))
        )

    def dnstap_addresses(self) -> list[Path | tuple[str, int]]:
        return [_socket_address(text) for text in _listed(self.dnstap)]

    def metrics_address(self) -> tuple[str, int] | None:
        if self.metrics is None:
            return None
        return _host_and_port(self.metrics, "metrics must be HOST:PORT, such as 127.0.0.1:9853")


def _listed(value: str | tuple[str, ...] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(dict.fromkeys(value or ()))


def _socket_address(text: str) -> Path | tuple[str, int]:
    if "://" not in text and ("/" in text or not (":" in text or text.isdigit())):
        return Path(text).expanduser()
    return _host_and_port(text, "dnstap must be a socket's path, or HOST:PORT")


def _host_and_port(text: str, rule: str) -> tuple[str, int]:
    try:
        address = urlsplit(f"//{text}")
        if address.hostname and address.port:
            return address.hostname, address.port
    except ValueError:
        pass
    raise ValueError(f"{rule}, not {text!r}")


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    return parse_config(json.dumps(_read_yaml(path), default=str), str(path))


def parse_config(text: str, origin: str) -> Config:
    """From JSON, in which strict checking still lets a list stand for a tuple."""
    from pydantic import TypeAdapter, ValidationError  # Slow to import, and only a file needs it.

    try:
        return TypeAdapter(Config).validate_json(text, strict=True)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise InputError(f"{origin}: {_explain(faults[0])}.") from None


def _explain(fault: Any) -> str:
    is_source = fault["loc"][:1] in (("interface",), ("follow",), ("dnstap",))
    key = ".".join(map(str, fault["loc"][: 1 if is_source else None]))  # Then comes a type's name.
    if fault["type"] == "unexpected_keyword_argument":
        part: Any = {"views": View, "defences": Defences}.get(fault["loc"][0], Config)
        known = [field.name for field in fields(part)]
        nearest = difflib.get_close_matches(fault["loc"][-1].lower(), known, n=1, cutoff=0)[0]
        return f"unknown key {key!r}. The nearest valid one is {nearest!r}"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    if fault["type"] == "missing":
        return f"the key {key!r} is missing"
    if not key:
        return "it must hold `key: value` lines, as configs/dnsguard.yaml does"
    return f"the key {key!r} is {fault['input']!r}. {fault['msg']}"


def _read_yaml(path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value]
            for index, (key, value) in enumerate(node.value):
                if value.value == "" and not value.style:  # YAML would take it for null.
                    raise InputError(f"{path}: {key.value!r} has no value. Give one, or null.")
                if key.value in keys[:index]:  # YAML would keep the last without a word.
                    line = key.start_mark.line + 1
                    raise InputError(
                        f"{path}: {key.value!r} is set again on line {line}. Keep one."
                    )
            return super().construct_mapping(node, deep)

    # YAML 1.1 takes 1e-3 for text.
    exponent = re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("+-.0123456789"))
    try:
        with path.open("rb") as file:
            content = yaml.load(file, Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return {} if content is None else content
