"""Reading the configuration, and saying what is wrong with it."""

import difflib
import io
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from dnsguard.config.allowances import Allowance
from dnsguard.config.fleet import Fleet
from dnsguard.config.outputs import Outputs
from dnsguard.config.settings import Config
from dnsguard.errors import InputError
from dnsguard.model import Defences, View

_MOST_BYTES = 2**20
_PARTS = {
    "views": View,
    "defences": Defences,
    "outputs": Outputs,
    "allowances": Allowance,
    "fleet": Fleet,
}
_OF_SEVERAL_TYPES = ("interface", "follow", "dnstap", "bytes_per_day")


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    content = _read_yaml(path)
    if isinstance(content, dict) and isinstance(name := content.get("allowances"), str):
        content |= _read_allowances(path.parent / Path(name).expanduser(), content.get("roles"))
    return _checked(content, path)


def _read_allowances(path: Path, roles: Any) -> dict[str, Any]:
    found = _read_yaml(path)
    found = {"allowances": found} if isinstance(found, list) else found
    if not isinstance(found, dict) or found.keys() - {"allowances", "roles"}:
        raise InputError(f"{path} must hold only `allowances` and `roles`.")
    if roles and "roles" in found:
        raise InputError(f"{path} sets `roles`, and so does the configuration. Keep one.")
    _checked(found := {"allowances": [], "roles": roles or {}} | found, path)
    return found


def _checked(content: Any, path: Path) -> Config:
    """Aliases can make a small file stand for a vast one, so the text has a limit too."""
    text = io.StringIO()
    try:
        for part in json.JSONEncoder(default=str).iterencode(content):
            if text.tell() + text.write(part) > 4 * _MOST_BYTES:
                raise ValueError("its aliases make it too large")
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be used: {error}.") from None
    return parse_config(text.getvalue(), str(path))


def parse_config(text: str, origin: str) -> Config:
    """From JSON, in which strict checking still lets a list stand for a tuple."""
    from pydantic import TypeAdapter, ValidationError  # Slow to import, and only a file needs it.

    try:
        return TypeAdapter(Config).validate_json(text, strict=True)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise InputError(f"{origin}: {_explain(faults[0])}.") from None


def _explain(fault: Any) -> str:
    place = fault["loc"]  # After a key of several types comes the name of one.
    place = place[: next((n + 1 for n, key in enumerate(place) if key in _OF_SEVERAL_TYPES), None)]
    key = ".".join(map(str, place))
    if fault["type"] == "unexpected_keyword_argument":
        part: Any = _PARTS[place[0]] if place[1:] else Config
        known = [field.name for field in fields(part)]
        nearest = difflib.get_close_matches(fault["loc"][-1].lower(), known, n=1, cutoff=0)[0]
        return f"unknown key {key!r}. The nearest valid one is {nearest!r}"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".removeprefix(": ")
    if fault["type"] == "missing":
        return f"the key {key!r} is missing"
    if not key:
        return "it must hold `key: value` lines, as configs/dnsguard.yaml does"
    shown = "of the wrong type" if "@" in repr(fault["input"]) else repr(fault["input"])  # A login.
    return f"the key {key!r} is {shown}. {fault['msg']}"


def _read_yaml(path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value]
            for index, (key, value) in enumerate(node.value):
                if value.value == "" and not value.style:  # YAML would take it for null.
                    raise InputError(f"{path}: {key.value!r} has no value. Give one, or null.")
                if key.value in keys[:index]:  # YAML would keep the last without a word.
                    line = key.start_mark.line + 1
                    raise InputError(
                        f"{path}: {key.value!r} is set again on line {line}. Keep one."
                    )
            return super().construct_mapping(node, deep)

    # YAML 1.1 takes 1e-3 for text.
    exponent = re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("+-.0123456789"))
    try:
        with path.open("rb") as file:
            if len(text := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise InputError(f"{path} is over 1 MiB, which is too large for a configuration.")
        content = yaml.load(text, Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return {} if content is None else content
