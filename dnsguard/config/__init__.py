"""The configuration's schema and loader. `configs/dnsguard.yaml` explains each key."""

from dnsguard.config.fleet import Fleet
from dnsguard.config.load import load_config, parse_config
from dnsguard.config.outputs import Outputs
from dnsguard.config.settings import EVERY_INTERFACE, NEED_RESTART, Config

__all__ = [
    "EVERY_INTERFACE",
    "NEED_RESTART",
    "Config",
    "Fleet",
    "Outputs",
    "load_config",
    "parse_config",
]
