"""Loads and validates the configuration, with error messages that never show a secret."""

import difflib
import io
import json
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dnsguard.config.allowances import Allowance
from dnsguard.config.defences import Defences
from dnsguard.config.fleet import Fleet
from dnsguard.config.outputs import Outputs
from dnsguard.config.settings import PACKAGED_RANKING, Config
from dnsguard.errors import InputError
from dnsguard.model.views import DEFAULT_VIEWS, View

if TYPE_CHECKING:
    from dnsguard.config.yaml_document import Document, Place

_MAX_EXPANDED_BYTES = 2**22
_SECTIONS = {
    "views": View,
    "defences": Defences,
    "outputs": Outputs,
    "allowances": Allowance,
    "fleet": Fleet,
}
_KEYS = {field.name for part in (Config, *_SECTIONS.values()) for field in fields(part)}
_UNION_TYPED_KEYS = ("interface", "follow", "dnstap", "bytes_per_day")
_FREE_MAPPINGS = ("roles", "webhook_headers")  # The operator chooses the keys of these mappings.
# `roles` is listed because a wrongly indented webhook header can be parsed as a role.
_MAY_HOLD_SECRETS = ("outputs", "fleet", "roles")


def load_config(path: Path | None) -> Config:
    """Return the configuration in a YAML file, or the defaults if `path` is None."""
    if path is None:
        return Config()
    document = _read_yaml(path)
    content = document.content
    if isinstance(content, dict) and isinstance(name := content.get("allowances"), str):
        content |= _read_allowances(path.parent / Path(name).expanduser(), content.get("roles"))
    if isinstance(content, dict) and isinstance(name := content.get("popular_domains"), str):
        file = str((path.parent / Path(name).expanduser()).absolute())
        content["popular_domains"] = name if name in (PACKAGED_RANKING, "") else file
    config = _validate(content, path, document.lines)
    # Installing 0.2 copied a file that lists its default views, which was no choice of the site's.
    has_earlier_defaults = config.views == tuple(v for v in DEFAULT_VIEWS if not v.is_of_new_names)
    return replace(config, views=DEFAULT_VIEWS) if has_earlier_defaults else config


def _read_yaml(path: Path) -> "Document":
    """Parse a YAML file. Raise InputError for a fault such as a repeated or blank key."""
    from dnsguard.config.yaml_document import Document  # PyYAML is imported only if needed.

    return Document(path, _KEYS, _FREE_MAPPINGS)


def _read_allowances(path: Path, roles: Any) -> dict[str, Any]:
    """Return the validated `allowances` and `roles` from a separate allowances file."""
    document = _read_yaml(path)
    found, lines = document.content, document.lines
    if isinstance(found, list):
        found, lines = {"allowances": found}, {("allowances", *at): n for at, n in lines.items()}
    if not isinstance(found, dict) or found.keys() - {"allowances", "roles"}:
        raise InputError(f"{path} must hold only `allowances` and `roles`.")
    if roles and "roles" in found:
        raise InputError(f"{path} sets `roles`, and so does the configuration. Keep one.")
    _validate(found := {"allowances": [], "roles": roles or {}} | found, path, lines)
    return found


def _validate(content: Any, path: Path, lines: Mapping["Place", int]) -> Config:
    """Return parsed YAML as a validated Config.

    YAML aliases can expand a small file enormously, so the expanded size is limited too.
    """
    text = io.StringIO()
    try:
        for part in json.JSONEncoder(default=str).iterencode(content):
            if text.tell() + text.write(part) > _MAX_EXPANDED_BYTES:
                raise ValueError("its aliases make it too large")
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be used: {error}.") from None
    return parse_config(text.getvalue(), str(path), lines)


def parse_config(text: str, origin: str, lines: Mapping["Place", int] | None = None) -> Config:
    """Return the Config in a JSON text, or raise InputError for the first invalid key.

    The input is JSON because pydantic's strict mode accepts a list for a tuple only in JSON.
    """
    from pydantic import TypeAdapter, ValidationError  # Imported late, because it is slow.

    try:
        return TypeAdapter(Config).validate_json(text, strict=True)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise InputError(f"{origin}: {_explain(faults[0], lines or {})}.") from None


def _explain(fault: Any, lines: Mapping["Place", int]) -> str:
    """Return a message for one pydantic error, quoting no value that could be a secret."""
    full_place = place = fault["loc"]
    # Cut the path after a union-typed key or a free mapping: the next element is pydantic's name
    # for a type, or text from the file.
    for depth, key in enumerate(full_place, 1):
        if key in _UNION_TYPED_KEYS or key in _FREE_MAPPINGS:
            place = full_place[:depth]
            break
    key = ".".join(map(str, place))
    where = f" on line {line}" if (line := lines.get(full_place) or lines.get(place)) else ""
    if fault["type"] == "unexpected_keyword_argument":
        part: Any = _SECTIONS[place[0]] if place[1:] else Config
        known = [field.name for field in fields(part)]
        nearest = difflib.get_close_matches(full_place[-1].lower(), known, n=1, cutoff=0)[0]
        named = f" {key!r}" if _resembles_a_key(full_place[-1]) else ""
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
    """Return whether an unknown key is close enough to a valid key to be safe to quote.

    A YAML mistake can turn a token or a header into a key.
    """
    is_a_word = re.fullmatch(r"[A-Za-z_-]+", text)
    return bool(is_a_word and difflib.get_close_matches(text.lower(), _KEYS, cutoff=0.8))
