"""A backlog opens what a replay would, and a forged old time buys nothing."""

import time

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.config.allowances import Allowance
from dnsguard.core.batch import Batch
from dnsguard.core.keys import domain_key
from dnsguard.core.times import HOUR_SECONDS, SECOND
from dnsguard.ingest.order.backlog import SourceClock
from dnsguard.model.model import Model, Rule
from dnsguard.store.store import Store
from tests.helpers import traffic
from tests.helpers.following import HEADER, zeek_line
from tests.helpers.lab import wait_for
from tests.helpers.support import VIEWS, batch_of, pipeline, windows_of
from tests.helpers.traffic import ANTIVIRUS, MIDNIGHT, name, query, tunnel

SLOW = Model((Rule(VIEWS["domain-6h"], 100, 100),))  # An incident is certain at 800 B in 6 hours.
EXAMPLE = domain_key(name("example.com"))


def in_turn(*arrivals):
    """Batches as a feed gives them. Each arrival is a sensor's number and its packets."""
    clock, current = SourceClock(), 0
    for sensor, packets in arrivals:
        for batch in batch_of(packets).slices(500):
            batch.rows["sensor"] = sensor
            clock.mark_backlog(batch, current)
            current = max(current, batch.rows["time"].max())
            yield batch


def openings(batches, model=None):
    return [alert for alert in pipeline(model).run(batches) if alert.opens]


def test_a_backlog_gives_the_windows_and_the_incidents_of_a_replay():
    packets = sorted([*traffic.site(hours=7), *tunnel("example.com", 300, 5000, client="10.0.0.9")])
    ahead = [query(8 * HOUR_SECONDS, f"www.{ANTIVIRUS}")]
    replayed = [batch_of(packets + ahead)]

    def domain_windows(batches):
        found = (w for w in windows_of(batches) if w[1][0] == 0 and name(ANTIVIRUS) not in w[1])
        return sorted((start, key, sorted(features.items())) for start, key, features, _ in found)

    assert domain_windows(in_turn((1, ahead), (2, packets))) == domain_windows(replayed)
    for model in (None, SLOW):
        late, on_time = (
            openings(in_turn((1, ahead), (2, packets)), model),
            openings(replayed, model),
        )
        assert EXAMPLE in [alert.key for alert in late]
        assert [(a.key, a.time) for a in late] == [(a.key, a.time) for a in on_time]


def test_the_evidence_of_a_late_tunnel_has_its_own_times():
    ahead = [query(3 * HOUR_SECONDS + step, f"{step}.example.com") for step in range(3)]
    (alert,) = openings(in_turn((1, ahead), (2, tunnel("example.com", 300, 600))))
    evidence = alert.incident.evidence
    assert evidence.first_time == (MIDNIGHT + 600) * SECOND
    assert evidence.queries == 3 + alert.incident.trigger.features["queries"]


@pytest.mark.parametrize("hours_later", [1, 7, 19])
def test_a_leak_that_is_split_between_a_punctual_and_a_late_sensor_adds_up(hours_later):
    halves = [list(tunnel("example.com", 15, 600, gap=60, seed=seed)) for seed in range(2)]
    later = [query(hours_later * HOUR_SECONDS + step, "example.com") for step in (0, 100)]
    detecting = pipeline(SLOW)
    list(detecting.run(in_turn((1, halves[0] + later))))
    assert detecting.stats().expected_alerts < 0.9
    totals, detecting = [], pipeline(SLOW)
    score = detecting.probabilities
    detecting.probabilities = lambda *scored: totals.append(score(*scored).max()) or score(*scored)
    list(detecting.run(in_turn((1, halves[0] + later), (2, halves[1]))))
    assert max(totals) == 1


@pytest.mark.parametrize("size", [1, 10_000])
def test_an_old_time_among_newer_ones_counts_as_new(size):
    now = 30 * 24 * HOUR_SECONDS
    packets = [query(now, "www.example.org"), *tunnel("example.com", 100, 0, gap=HOUR_SECONDS)]
    rows = Batch.join([batch_of([packet]) for packet in packets])
    clock, batches = SourceClock(), list(rows.slices(size))
    for batch in batches:
        clock.mark_backlog(batch, (MIDNIGHT + now) * SECOND)
    assert not np.concatenate([batch.is_late() for batch in batches]).any()
    assert [alert.key for alert in openings(batches)] == [EXAMPLE]


def test_a_source_cannot_use_the_same_past_twice():
    ahead = [query(10 * HOUR_SECONDS, "www.example.org")]
    passes = [(2, list(tunnel("example.com", 100, gap=300, seed=seed))) for seed in range(2)]
    bursts_only = Model((Rule(VIEWS["domain-20s"]),))
    assert not openings(in_turn((1, ahead), passes[0]), bursts_only)
    assert [alert.key for alert in openings(in_turn((1, ahead), *passes), bursts_only)] == [EXAMPLE]


def append(path, packets, start):
    with path.open("a") as log:
        log.writelines(zeek_line(p, start + p.time / SECOND - MIDNIGHT) for p in packets)


def test_a_writer_that_stalled_for_hours_opens_only_its_tunnel(following):
    packets = sorted([*traffic.site(hours=6, most_names=20), *tunnel("example.com", 300, 5000)])
    following.start()
    time.sleep(1)  # Detection has reached the present.
    start = time.time() - 6.5 * HOUR_SECONDS
    append(following.folder / "dns.log", packets, start)
    wait_for(lambda: following.metrics()["dnsguard_queries_total"] == len(packets))
    following.stop()
    assert following.opened() == ["example.com"]
    with Store(following.state) as store:
        assert len(store.history.spans()) >= 6


def test_a_restart_with_a_backlog_beside_a_quiet_log(following):
    (quiet := following.folder / "quiet.log").write_text(HEADER)
    following.configure(follow=[str(following.folder / "dns.log"), str(quiet)])
    following.start()
    append(quiet, [query(0, "www.example.org")], time.time())
    wait_for(lambda: following.metrics()["dnsguard_queries_total"] == 1)
    following.stop()
    packets = sorted([*traffic.site(hours=6, most_names=20), *tunnel("example.com", 300, 5000)])
    append(following.folder / "dns.log", packets, time.time() - 6.5 * HOUR_SECONDS)
    following.start()
    wait_for(lambda: following.metrics()["dnsguard_queries_total"] == len(packets))
    following.stop()
    assert following.opened() == ["example.com"]


def test_a_backlog_draws_on_the_allowance_of_its_own_day():
    config = Config(allowances=(Allowance("example.com", 4000, "A test."),))
    days = [list(tunnel("example.com", 100, day * 86400, seed=day)) for day in range(3)]

    def keys(*arrivals):
        return [alert.key for alert in pipeline(config=config).run(in_turn(*arrivals))]

    assert keys((1, days[2]), (2, days[0] + days[1])) == []
    assert keys((1, days[1] + days[2]), (2, list(tunnel("example.com", 100, 86400)))) == [EXAMPLE]
