"""The `dnsguard backup` and `dnsguard restore` commands, which copy a state to and from a file."""

import logging
from pathlib import Path

import click

from dnsguard.cli import options

log = logging.getLogger(__name__)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.state
@options.config
def backup(file: Path, state: Path | None, config_file: Path | None) -> None:
    """Write the state to FILE, also while the daemon runs. It holds the secret."""
    from dnsguard.cli.states import open_flushed_state
    from dnsguard.store.backup import back_up

    with open_flushed_state(state, config_file) as (store, _):
        back_up(store, file)
    log.info("The state is in %s. Guard it: it holds the secret.", file)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.state
@options.config
def restore(file: Path, state: Path | None, config_file: Path | None) -> None:
    """Make a state from a backup, in a directory that is empty or absent."""
    from dnsguard.cli.states import required_state_folder
    from dnsguard.config import load_config
    from dnsguard.store import backup

    backup.restore(file, folder := required_state_folder(state, load_config(config_file)))
    log.info("The state is restored in %s.", folder)
