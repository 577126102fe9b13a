"""Checks and opens the live sources that a configuration names.

Imports are deferred so that only the configured sources' JIT kernels are loaded.
"""

import importlib
from collections.abc import Iterator

from dnsguard.config import Config
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.ingest.live.source import LiveSource
from dnsguard.jit import load_all


def check_sources(config: Config) -> None:
    """Raise InputError for an unusable interface or log, before any slow JIT compilation."""
    for interface in config.interfaces():
        from dnsguard.ingest.live.af_packet import check_interface

        check_interface(interface)
    for path in config.followed_logs():
        from dnsguard.ingest.live.tail import check_log

        check_log(path)


def open_sources(config: Config, checkpoint: Checkpoint) -> list[LiveSource]:
    """Load the JIT kernels, then open every configured source. Logs resume at the checkpoint."""
    for module, is_needed in (
        ("live.af_packet", config.interfaces()),
        ("logs.lines", config.follow),
        ("logs.zeek_tsv", config.follow),
        ("live.dnstap_server", config.dnstap),
    ):
        if is_needed:
            importlib.import_module(f"dnsguard.ingest.{module}")
    load_all()  # Compile before any source opens, so that no packet waits for the compiler.
    return list(_open(config, checkpoint))


def _open(config: Config, checkpoint: Checkpoint) -> Iterator[LiveSource]:
    """Open and yield each configured source: followed logs, dnstap sockets, then interfaces."""
    for path in config.followed_logs():
        from dnsguard.ingest.live.tail import TailedLog

        yield TailedLog(path, config.ports, config.zone(), checkpoint)
    for address in config.dnstap_addresses():
        from dnsguard.ingest.live.dnstap_server import DnstapServer

        yield DnstapServer(address)
    for interface in config.interfaces():
        from dnsguard.ingest.live.af_packet import PacketRing

        yield PacketRing(interface, config.ports, config.ring_mib)
