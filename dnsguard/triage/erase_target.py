"""Recognises the client or name that `forget` erases, in keys, text, events and incidents."""

import ipaddress
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from dnsguard.core.addresses import address_text
from dnsguard.core.keys import CLIENT, domain_key, key_text
from dnsguard.core.names import name_from_text
from dnsguard.detect.incident import Incident
from dnsguard.features.pseudonyms import is_pseudonym


def _reverse_key(address: bytes) -> bytes:
    """Return the key of the address's reverse-DNS (PTR) name."""
    return domain_key(name_from_text(ipaddress.ip_address(address_text(address)).reverse_pointer))


def _parents(name: bytes) -> Iterator[bytes]:
    """Yield each ancestor of a wire-format name, from its parent to the root."""
    while name:
        yield (name := name[1 + name[0] :])


def _pattern(key: bytes) -> str:
    """Return a regular expression for the key's text, which also finds it under a subdomain."""
    text = re.escape(key_text(key)).replace("\\\\", "\\\\+")  # JSON doubles a backslash.
    return rf"(?<![\w-]){text}(?![\w-]|[.:]\w)"


def _names_and_notes(line: str) -> str:
    """Return the text of an event's fields that hold a query name, or that a person typed."""
    event = json.loads(line)
    own = event.get("dnsguard", {})
    evidence = own.get("evidence", {})
    names = evidence.get("names", {})
    parts = [
        *event.get("dns", {}).get("question", {}).values(),
        *(names.get("first"), names.get("costliest"), *names.get("later", ())),
        (evidence.get("subtree") or {}).get("name"),
        own["incident"].get("note") if "incident" in own else event["event"].get("reason"),
    ]
    return " ".join(filter(None, parts))


class EraseTarget:
    """The keys to erase: clients with their reverse-DNS names, and names with their subdomains."""

    def __init__(self, *keys: bytes) -> None:
        clients = {key for key in keys if key[0] == CLIENT}
        self.keys = {*keys, *(_reverse_key(c[1:]) for c in clients if not is_pseudonym(c[1:]))}
        names = {key[1:] for key in self.keys - clients}
        self._names = tuple(name for name in names if names.isdisjoint(_parents(name)))
        self._addresses = {key[1:].hex() for key in clients}
        self.topmost_keys = [*clients, *map(domain_key, self._names)]
        self._pattern = re.compile("|".join(map(_pattern, self.topmost_keys)), re.IGNORECASE)

    def covers(self, key: bytes) -> bool:
        """Return whether the key is a target client, a target name, or below a target name."""
        return key in self.keys if key[0] == CLIENT else self._covers_name(key[1:])

    def _covers_name(self, name: bytes) -> bool:
        if not (name := name.lower()).endswith(self._names):
            return False
        return any(suffix in self._names for suffix in (name, *_parents(name)))

    def is_in_event(self, line: str) -> bool:
        """Return whether an event's JSON line mentions the target.

        A single-label name, such as `client`, may also be one of the event's own words, so such a
        name counts only in query names and notes.
        """
        found = [match[0] for match in self._pattern.finditer(line)]
        if any("." in text or ":" in text for text in found):
            return True
        return bool(found and self._pattern.search(_names_and_notes(line)))

    def redacted(self, text: str) -> str:
        return self._pattern.sub("(forgotten)", text)

    def erase_from_incident(self, incident: Incident) -> None:
        """Remove the target's addresses and names, in place, from an incident of another key."""
        evidence = incident.evidence

        def kept(name: str | None) -> str | None:
            return None if name is None or self._covers_name(bytes.fromhex(name)) else name

        for address in self._addresses:
            evidence.clients.pop(address, None)
            incident.day_clients.pop(address, None)
        incident.reported_clients = [
            c for c in incident.reported_clients if c not in self._addresses
        ]
        evidence.first_name, evidence.costliest_name = map(
            kept, (evidence.first_name, evidence.costliest_name)
        )
        evidence.later_names = list(filter(kept, evidence.later_names))
        evidence.subtrees = {name: size for name, size in evidence.subtrees.items() if kept(name)}
        if trigger := incident.trigger:
            client = "" if trigger.client in self._addresses else trigger.client
            incident.trigger = replace(trigger, client=client, name=kept(trigger.name) or "")
