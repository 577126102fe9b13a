"""Reading the configuration, and saying what is wrong with it without showing a secret."""

import difflib
import io
import json
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dnsguard.config.allowances import Allowance
from dnsguard.config.defences import Defences
from dnsguard.config.fleet import Fleet
from dnsguard.config.outputs import Outputs
from dnsguard.config.settings import Config
from dnsguard.errors import InputError
from dnsguard.model.views import View

if TYPE_CHECKING:
    from dnsguard.config.yaml_document import Document, Place

_MAX_EXPANDED_BYTES = 2**22
_PARTS = {
    "views": View,
    "defences": Defences,
    "outputs": Outputs,
    "allowances": Allowance,
    "fleet": Fleet,
}
_KEYS = {field.name for part in (Config, *_PARTS.values()) for field in fields(part)}
_OF_SEVERAL_TYPES = ("interface", "follow", "dnstap", "bytes_per_day")
_FREE_MAPPINGS = ("roles", "webhook_headers")  # Their keys are the operator's own words.
_MAY_HOLD_SECRETS = ("outputs", "fleet", "roles")  # A header that is indented wrongly is a role.


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    document = _read_yaml(path)
    content = document.content
    if isinstance(content, dict) and isinstance(name := content.get("allowances"), str):
        content |= _read_allowances(path.parent / Path(name).expanduser(), content.get("roles"))
    return _checked(content, path, document.lines)


def _read_yaml(path: Path) -> "Document":
    from dnsguard.config.yaml_document import Document  # Only a file needs PyYAML.

    return Document(path, _KEYS, _FREE_MAPPINGS)


def _read_allowances(path: Path, roles: Any) -> dict[str, Any]:
    document = _read_yaml(path)
    found, lines = document.content, document.lines
    if isinstance(found, list):
        found, lines = {"allowances": found}, {("allowances", *at): n for at, n in lines.items()}
    if not isinstance(found, dict) or found.keys() - {"allowances", "roles"}:
        raise InputError(f"{path} must hold only `allowances` and `roles`.")
    if roles and "roles" in found:
        raise InputError(f"{path} sets `roles`, and so does the configuration. Keep one.")
    _checked(found := {"allowances": [], "roles": roles or {}} | found, path, lines)
    return found


def _checked(content: Any, path: Path, lines: Mapping["Place", int]) -> Config:
    """Aliases can make a small file stand for a vast one, so the text has a limit too."""
    text = io.StringIO()
    try:
        for part in json.JSONEncoder(default=str).iterencode(content):
            if text.tell() + text.write(part) > _MAX_EXPANDED_BYTES:
                raise ValueError("its aliases make it too large")
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be used: {error}.") from None
    return parse_config(text.getvalue(), str(path), lines)


def parse_config(text: str, origin: str, lines: Mapping["Place", int] | None = None) -> Config:
    """From JSON, in which strict checking still lets a list stand for a tuple."""
    from pydantic import TypeAdapter, ValidationError  # Slow to import, and only a file needs it.

    try:
        return TypeAdapter(Config).validate_json(text, strict=True)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise InputError(f"{origin}: {_explain(faults[0], lines or {})}.") from None


def _explain(fault: Any, lines: Mapping["Place", int]) -> str:
    whole = place = fault["loc"]
    for depth, key in enumerate(whole, 1):  # After these comes a type's name, or the file's text.
        if key in _OF_SEVERAL_TYPES or key in _FREE_MAPPINGS:
            place = whole[:depth]
            break
    key = ".".join(map(str, place))
    where = f" on line {line}" if (line := lines.get(whole) or lines.get(place)) else ""
    if fault["type"] == "unexpected_keyword_argument":
        part: Any = _PARTS[place[0]] if place[1:] else Config
        known = [field.name for field in fields(part)]
        nearest = difflib.get_close_matches(whole[-1].lower(), known, n=1, cutoff=0)[0]
        named = f" {key!r}" if _resembles_a_key(whole[-1]) else ""
        return f"unknown key{named}{where}. The nearest valid one is {nearest!r}"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    if fault["type"] == "missing":
        return f"the key {key!r} is missing"
    if not key:
        return "it must hold `key: value` lines, as configs/dnsguard.yaml does"
    value = fault["input"]
    is_safe = place[0] not in _MAY_HOLD_SECRETS and re.fullmatch(r"[\w.%-]{1,12}", str(value))
    return f"the key {key!r} is {repr(value) if is_safe else 'wrong'}{where}. {fault['msg']}"


def _resembles_a_key(text: str) -> bool:
    """Only then is it named, since a slip can turn a token or a header into a key."""
    is_a_word = re.fullmatch(r"[A-Za-z_-]+", text)
    return bool(is_a_word and difflib.get_close_matches(text.lower(), _KEYS, cutoff=0.8))
