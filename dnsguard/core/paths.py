"""Finds the default folder for the state."""

import os
from pathlib import Path


def default_state_folder() -> Path:
    """Return systemd's folder for the service, or else the user's by the XDG convention."""
    try:
        home = Path.home()
    except RuntimeError:  # A service's user may have no home. Writes then fail with a clear error.
        home = Path("/nonexistent")
    usual = Path(os.environ.get("XDG_STATE_HOME") or home / ".local/state", "dnsguard")
    return Path(os.environ.get("STATE_DIRECTORY") or usual)
