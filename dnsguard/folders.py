"""Where dnsguard keeps things when it is not told (the XDG base directories, and systemd's)."""

import os
from pathlib import Path


def _user_folder(variable: str, below_home: str) -> Path:
    try:
        return Path(os.environ.get(variable) or Path.home() / below_home, "dnsguard")
    except RuntimeError:  # A service's user may have no home. Writing here then fails plainly.
        return Path("/nonexistent", below_home, "dnsguard")


def cache_folder() -> Path:
    return _user_folder("XDG_CACHE_HOME", ".cache")


def default_state_folder() -> Path:
    return Path(os.environ.get("STATE_DIRECTORY") or _user_folder("XDG_STATE_HOME", ".local/state"))
