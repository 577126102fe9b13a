"""The live sources that a configuration names. Only their own kernels are loaded."""

import importlib
from collections.abc import Iterator

from dnsguard.config import Config
from dnsguard.ingest.live import LiveSource
from dnsguard.kernels import load_all
from dnsguard.records import Checkpoint


def check_sources(config: Config) -> None:
    """Refuse at once, before any compiling, what can be seen to be wrong."""
    for interface in config.interfaces():
        from dnsguard.ingest.ring import check_interface

        check_interface(interface)
    for path in config.followed_logs():
        from dnsguard.ingest.follow import check_log

        check_log(path)


def open_sources(config: Config, checkpoint: Checkpoint) -> list[LiveSource]:
    for module, is_needed in (
        ("ring", config.interfaces()),
        ("lines", config.follow),
        ("zeek", config.follow),
        ("listener", config.dnstap),
    ):
        if is_needed:
            importlib.import_module(f"dnsguard.ingest.{module}")
    load_all()  # Before anything opens, so that no packet waits for a compiler.
    return list(_open(config, checkpoint))


def _open(config: Config, checkpoint: Checkpoint) -> Iterator[LiveSource]:
    for path in config.followed_logs():
        from dnsguard.ingest.follow import FollowedLog

        yield FollowedLog(path, config.ports, config.zone(), checkpoint)
    for address in config.dnstap_addresses():
        from dnsguard.ingest.listener import Listener

        yield Listener(address)
    for interface in config.interfaces():
        from dnsguard.ingest.ring import Ring

        yield Ring(interface, config.ports, config.ring_mib)
