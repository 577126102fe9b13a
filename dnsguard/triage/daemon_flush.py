"""Gets a running daemon to store what it holds in memory."""

from dnsguard.store.store import Store

_DAEMON_TIMEOUT_SECONDS = 5


def flush_daemon(store: Store) -> None:
    """Ask a running daemon to store its buffered windows and evidence, and wait a few seconds."""
    if store.has_writer():
        with store.commands.send(None, _DAEMON_TIMEOUT_SECONDS):
            pass
