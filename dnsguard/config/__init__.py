"""The configuration. `configs/dnsguard.yaml` explains each key."""

from dnsguard.config.files import load_config, parse_config
from dnsguard.config.fleet import Fleet
from dnsguard.config.outputs import Outputs
from dnsguard.config.settings import DEFAULT_VIEWS, EVERY_INTERFACE, NEED_RESTART, Config

__all__ = [
    "DEFAULT_VIEWS",
    "EVERY_INTERFACE",
    "NEED_RESTART",
    "Config",
    "Fleet",
    "Outputs",
    "load_config",
    "parse_config",
]
