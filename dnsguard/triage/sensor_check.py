"""Reports for `dnsguard check` what traffic a sensor sees, and whether that suits detection."""

import ipaddress
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from dnsguard.config import Config
from dnsguard.core.addresses import address_text
from dnsguard.core.batch import FORWARDED, QUESTION, Batch
from dnsguard.core.distinct_addresses import distinct_addresses
from dnsguard.ingest.hints import hint
from dnsguard.ingest.stats import DUPLICATE, FORWARDED_COPY, ParseStats
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.pipeline import Pipeline
from dnsguard.render.status import case_randomisation_note
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.triage.zone_suggestions import ZoneSuggestions

_MAX_ADDRESSES, _SHOWN_ADDRESSES = 2**16, 3
_DOMINANT_CLIENT_SHARE = 0.9


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


class SensorCheck:
    def __init__(self, config: Config, zones: ZoneSuggestions) -> None:
        self._config, self._responses, self._zones = config, 0, zones
        self._recorder = HistoryRecorder(zones.add_chunk)
        # Nothing is stored or judged, so real addresses are used, and no ranking is needed.
        config = replace(config, pseudonyms=False, popular_domains=None)
        self._pipeline = Pipeline(
            config, Model.load(STARTER_PATH), b"check", self._recorder.add, keeps_all_totals=False
        )
        self._clients, self._servers, self._forwarders = (Counter[bytes]() for _ in range(3))

    def add(self, batches: Iterable[Batch]) -> None:
        for _ in self._pipeline.run(map(self._count, batches)):
            pass
        self._recorder.flush()

    def _count(self, batch: Batch) -> Batch:
        """Count the batch's responses, and its queries by address. Return the batch unchanged."""
        self._zones.add_batch(batch)
        self._responses += int(batch.has_response().sum())
        ends: tuple[tuple[Counter[bytes], int, Literal["client", "server"]], ...] = (
            (self._clients, QUESTION, "client"),
            (self._servers, QUESTION, "server"),
            (self._forwarders, FORWARDED, "client"),
        )
        for counts, content, end in ends:
            if len(counts) < _MAX_ADDRESSES and (chosen := batch.rows["content"] == content).any():
                addresses, places = distinct_addresses(batch, end)
                found = np.bincount(places[chosen], minlength=len(addresses)).tolist()
                counts.update(+Counter(dict(zip(addresses, found, strict=True))))
        return batch

    def findings(self, stats: ParseStats) -> Iterator[Finding]:
        """Yield findings on the traffic seen, such as its losses, clients and servers."""
        if not stats.used:
            cause = hint(stats) if stats.read else "Check the interface, the mirror and `ports`."
            yield Finding("FAIL", "Traffic", f"No query was seen. {cause}")
            return
        yield Finding("FAIL" if stats.is_largely_unparsed else "ok", "Traffic", f"{stats}.")
        if stats.lost:
            yield Finding("FAIL", "Drops", f"{stats.lost:,} were lost unread. Raise ring_mib.")
        yield self._clients_finding()
        forwarders = self._forwarders + (self._clients & self._servers)
        copies = stats.counts[FORWARDED_COPY]
        yield Finding(
            "ok",
            "Forwarders",
            f"{_busiest(forwarders)}. Their {copies:,} copies of clients' queries count once."
            if forwarders
            else "None seen.",
        )
        yield from self._server_findings()
        share = stats.counts[DUPLICATE] / (stats.used + copies + stats.counts[DUPLICATE])
        yield Finding("ok", "Duplicates", f"{share:.0%} of queries were mirrored copies, left out.")
        sources = self._pipeline.health().case_randomisers
        text = (
            case_randomisation_note(sources)
            if sources
            else "No source randomises letter case (0x20)."
        )
        yield Finding("note" if sources else "ok", "Case", text)
        text = "Visible." if self._responses else "Not visible, so incidents will not show them."
        yield Finding("ok", "Responses", text)

    def _clients_finding(self) -> Finding:
        text = f"{len(self._clients):,} seen: {_busiest(self._clients)}."
        if max(self._clients.values()) < _DOMINANT_CLIENT_SHARE * self._clients.total():
            return Finding("ok", "Clients", text)
        advice = "If that is a resolver or a NAT gateway, tap its other side to see who asks."
        return Finding("note", "Clients", f"{text} One address sends nearly all. {advice}")

    def _server_findings(self) -> Iterator[Finding]:
        """Yield the busiest servers, as a note if most queries go to ones outside `resolvers`."""
        resolver_networks = self._config.resolver_networks()
        known = Counter(
            {s: n for s, n in self._servers.items() if any(s)}
        )  # Logs may omit the server.
        outside = Counter(
            {
                server: count
                for server, count in known.most_common(1000)
                if not any(
                    ipaddress.ip_address(address_text(server)) in net for net in resolver_networks
                )
            }
        )
        if 2 * outside.total() > known.total():
            text = (
                f"Most queries go to servers that `resolvers` does not list: {_busiest(outside)}."
            )
            yield Finding("note", "Resolvers", f"{text} List those that are the site's own.")
        elif known:
            yield Finding("ok", "Resolvers", f"{_busiest(known)}.")


def _busiest(counts: Counter[bytes]) -> str:
    """Return text that lists the addresses with the most queries, each with its share."""
    shares = [
        f"{address_text(a)} ({n / counts.total():.0%})"
        for a, n in counts.most_common(_SHOWN_ADDRESSES)
    ]
    return ", ".join(shares) + ", and more" * (len(counts) > _SHOWN_ADDRESSES)
