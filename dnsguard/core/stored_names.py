"""Writing dataclasses as JSON under the keys that released files use, and reading them back."""

from typing import Any

# Maps a field's name in the code to its key in a stored incident or model, where the two differ.
_STORED_NAMES = {
    "trigger": "flag",
    "last_triggered": "last_flagged",
    "evidence": "dossier",
    "reported_at": "told_at",
    "reported_bytes": "told_bytes",
    "reported_burst": "told_burst",
    "reported_clients": "told_clients",
    "named_queries": "named",
    "step_seconds": "step",
    "settings_digest": "basis",
}
_FIELD_NAMES = {stored: field for field, stored in _STORED_NAMES.items()}


def stored_form(instance: object) -> dict[str, Any]:
    """Return a dataclass's fields as a dict, under the keys that stored files use."""
    return {_STORED_NAMES.get(name, name): value for name, value in vars(instance).items()}


def fields_from(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored dict with its keys changed to the dataclass's field names."""
    return {_FIELD_NAMES.get(name, name): value for name, value in stored.items()}
