"""Reads a YAML file that may hold passwords. Errors give a line number and quote no value."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from dnsguard.errors import InputError

_MAX_BYTES = 2**20
Place = tuple[str | int, ...]  # The keys and indexes that lead to a value.

# Messages never quote the values of these keys. Any other value may be quoted, as a path or a
# name, so it is checked for a secret that a YAML mistake has joined to it.
_NEVER_QUOTED = ("server", "webhook_headers")
_ADDRESSES = ("syslog", "webhook")
_ADDRESS_OR_KEY = re.compile(r"://|\s[\w-]+:")
_KEY_IN_PROSE = re.compile(r"\b(webhook\w*|credentials):|\s(X-[\w-]+|Authorization):|://\S*@")


class _Loader(yaml.SafeLoader):
    """A safe loader that reads 1e-3 as a number, where YAML 1.1 would read a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$"), list("+-.0123456789")
)


class Document:
    """A parsed YAML file: its `content`, and in `lines` the line number of each key."""

    def __init__(self, path: Path, known_keys: Collection[str], free_keys: Collection[str]) -> None:
        """Read and check the file. The mappings under `free_keys` may have any text as keys."""
        self._path, self._known_keys, self._free_keys = path, known_keys, free_keys
        self._seen, self.lines = set[tuple[yaml.Node, str]](), dict[Place, int]()
        try:
            with path.open("rb") as file:
                text = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if len(text) > _MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, which is too large for a configuration.")
        try:
            content = self._load(text)
        except InputError:
            raise
        except Exception as error:  # PyYAML raises many types of error, and most quote the file.
            raise InputError(
                f"{path} is not valid YAML{_position(error)}. Check the indentation, which takes "
                "no tabs, and put quotes around a value that has punctuation."
            ) from None
        self.content: Any = {} if content is None else content

    def _load(self, text: bytes) -> Any:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        self._check(root, (), "")
        return loader.construct_document(root)

    def _check(self, node: yaml.Node, place: Place, owner: str) -> None:
        """Reject empty values, duplicate keys and run-on values at or below `node`.

        `owner` is the configuration key whose value is, or contains, the node.
        """
        if (node, owner) in self._seen:  # Aliases can lead to one node very many times.
            return
        self._seen.add((node, owner))
        if isinstance(node, yaml.MappingNode):
            self._check_mapping(node, place, owner)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._check(item, (*place, index), owner)
        elif owner and _has_run_on(node, owner):
            raise InputError(
                f"{self._path}: the value of {owner!r} on line {node.start_mark.line + 1} runs on, "
                "or holds what belongs to another key. Check its quotes, and what follows it."
            )

    def _check_mapping(self, node: yaml.MappingNode, place: Place, owner: str) -> None:
        """Record each key's line and check its value. Refuse a key that is blank or repeated.

        `place` is the path to the mapping, and `owner` is the setting that holds it. An error
        quotes only a known key.
        """
        names, is_free = set[str](), owner in self._free_keys
        for key, value in node.value:
            name, line = str(key.value) if key.id == "scalar" else "", key.start_mark.line + 1
            known = name if name in self._known_keys and not is_free else ""
            subject = f"{self._path}: {repr(known) if known else 'a key'}"
            if value.value == "" and not value.style:  # YAML would read a blank as null.
                raise InputError(
                    f"{subject} has no value on line {line}. Write `key: value`, or `key: null`."
                )
            if name in names:  # YAML would silently keep the last value.
                raise InputError(f"{subject} is set again on line {line}. Keep one.")
            names.add(name)
            self.lines[(*place, name)] = line
            self._check(value, (*place, name), owner if is_free or name == "<<" else known)


def _has_run_on(node: yaml.Node, owner: str) -> bool:
    """Return whether a scalar value seems to include text that belongs to another key.

    A missing space, comma or quote makes YAML join the next key to a value.
    """
    if owner in _NEVER_QUOTED:
        return False
    if owner == "reason":
        return bool(_KEY_IN_PROSE.search(node.value))
    if node.start_mark.line != node.end_mark.line and len(node.value.split()) > 1:
        return True
    return owner not in _ADDRESSES and bool(_ADDRESS_OR_KEY.search(node.value))


def _position(error: Exception) -> str:
    """Return " at line N, column M" for a YAML error, or "" if the error has no position."""
    if not isinstance(error, yaml.MarkedYAMLError) or not (mark := error.problem_mark):
        return ""
    position, start = f" at line {mark.line + 1}, column {mark.column + 1}", error.context_mark
    if start and start.line != mark.line:
        position += f", in what begins on line {start.line + 1}"
    return position
