"""Opening the state that a command names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dnsguard.config import Config, load_config
from dnsguard.errors import InputError
from dnsguard.store import Store


@contextmanager
def opened(
    state: Path | None,
    config_file: Path | None,
    *,
    editable: bool = False,
    may_create: bool = False,
) -> Iterator[tuple[Store, Config]]:
    config = load_config(config_file)
    if (folder := state or config.state_folder) is None:
        raise InputError("This needs a state. Give --state DIR.")
    is_new = may_create and not (folder / "state.db").exists()
    with closing(Store(folder, writable=is_new, editable=editable)) as store:
        yield store, config
