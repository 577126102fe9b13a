"""kill -9 of the daemon and of its retrain worker at random moments, under traffic and verdicts."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import QUERIES
from dnsguard.features.qname import hash_keys
from dnsguard.features.tables import FeatureTables
from dnsguard.store.store import Store
from dnsguard.triage.verdicts import give_verdict
from tests.helpers.lab import wait_for
from tests.helpers.traffic import name, query, tunnel

_SLOW = "site1.com"


def workers_of(daemon):
    lists = Path(f"/proc/{daemon.pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def _kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _days_queries(store):
    tables = FeatureTables(store.secret)
    tables.resume(store.checkpoint(), 2**62)
    totals = tables.totals("domain", DAY_SECONDS).rows
    (key_hash,) = hash_keys(tables.meter.hash_key, [domain_key(name(_SLOW))])
    return totals["features"][totals["key_hash"] == key_hash, QUERIES].sum()


def endure(following, rounds, random):
    """The state must be trained on an earlier day, and the run must not cross midnight, UTC."""
    budget = {"incidents_per_day": 10**6, "phi": 1}  # Or retrains would give way to these tunnels.
    following.configure(retrain_seconds=1, **budget)
    counts, verdicts, stored, sent = Counter(), {}, set(), 0
    day = time.time() // DAY_SECONDS
    for number in range(rounds):
        following.start()
        following.write(
            tunnel(f"leak{number}.com", 80, client=f"10.1.{number // 250}.{number % 250}")
        )
        with Store(following.state, access="edit") as store:
            for step in range(random.randrange(1, 25)):
                following.write([query(0, f"www.{_SLOW}", f"10.2.0.{step}")])
                sent += 1
                time.sleep(random.uniform(0, 0.15))
                if random.random() < 0.15:  # A command makes it save, so that kills land in saves.
                    with store.commands.send(None, random.uniform(0, 0.4)):
                        pass
            if (records := store.incidents.still_open()) and random.random() < 0.4:
                verdicts[records[0].id] = verdict = random.choice(["benign", "malicious"])
                give_verdict(store, Config(), records[0], verdict, "", int(time.time()))
                time.sleep(random.uniform(0, 0.5))
        workers = workers_of(following.process)
        if workers and random.random() < 0.5:
            _kill(workers)
            time.sleep(random.uniform(0, 0.3))
            workers = workers_of(following.process)
            counts["workers alone"] += 1
        following.kill()
        _kill(workers)  # As systemd would.
        counts.update(daemons=1, workers=len(workers))

        with Store(following.state, checks_integrity=True) as store:
            store.model(), store.checkpoint(), store.arrays("absences")
            records = {record.id: record for record in store.incidents.all()}
        told = {
            event["dnsguard"]["incident"]["id"] for event in following.events("incident-opened")
        }
        assert stored | told <= set(records)
        assert all(records[incident].verdict == verdict for incident, verdict in verdicts.items())
        stored = set(records)

    following.configure(**budget)
    following.start()
    wait_for(lambda: len(set(following.opened())) == rounds)
    following.stop()
    events = following.events("incident-opened")
    with Store(following.state, checks_integrity=True) as store:
        assert (
            len(store.incidents.all()) == len({event["event"]["id"] for event in events}) == rounds
        )
        assert _days_queries(store) == sent or time.time() // DAY_SECONDS != day
        counts.update(
            incidents=rounds, verdicts=len(verdicts), models=len(store.models.decisions())
        )
    counts["events delivered twice"] = len(events) - rounds
    return counts
