"""A tunnel in the training logs is not learned until an analyst calls it benign."""

import shutil

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.times import DAY_SECONDS
from dnsguard.daemon.retention import enforce_retention
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn
from tests.helpers.support import baseline_of, batch_of, json_lines, pipeline, run
from tests.helpers.traffic import ANTIVIRUS, MIDNIGHT, address, name, query, site, tunnel

INFECTED = "192.168.1.77"
TUNNEL, THE_CLIENT = domain_key(name("example.com")), client_key(address(INFECTED))
ONE_DAY = Config(learning_hours=24)


def leak(day):
    """Return a tunnel that carries 200 kB in 20 hours."""
    return tunnel("t.example.com", 6667, day * DAY_SECONDS + 7200, 11, seed=day, client=INFECTED)


@pytest.fixture(scope="module")
def _trained_on_it(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dirty")
    usual = [query(600 * step, "www.site0.com", INFECTED) for step in range(144)]
    write_capture(folder / "day.pcap", sorted([*site(24), *usual, *leak(0)]))
    return folder / "state", run("train", folder / "day.pcap", "--state", folder / "state").stderr


@pytest.fixture
def state(_trained_on_it, tmp_path):
    return shutil.copytree(_trained_on_it[0], tmp_path / "state")


def incident_of(state):
    rows = json_lines("incidents", "list", "--state", state)
    (row,) = (row for row in rows if row["client"] == INFECTED)
    return row


def flagged_next_day(store):
    detecting = pipeline(store.model(), secret=store.secret)
    return [alert.key for alert in detecting.run([batch_of(leak(1))], store.checkpoint())]


def test_train_opens_an_incident_and_says_so(_trained_on_it, state):
    row = incident_of(state)
    assert (row["domain"], row["status"]) == ("example.com", "open")
    assert "not learned until it gets a benign verdict" in _trained_on_it[1]


def test_neither_the_domain_nor_its_client_learns_it_and_it_is_still_flagged(state):
    with Store(state) as store:
        model = store.model()
        assert (model.learning.is_starter, TUNNEL in model.keys) == (False, False)
        assert baseline_of(model, THE_CLIENT, "client-6h") < 1000
        assert baseline_of(model, domain_key(name(ANTIVIRUS)), "domain-6h") > 7000
        assert flagged_next_day(store)[0] == TUNNEL


@pytest.mark.parametrize("verdict", ["benign", "malicious", "exercise"])
def test_only_a_benign_verdict_lets_it_be_learned(state, verdict):
    run("incidents", "close", incident_of(state)["id"], "--as", verdict, "--state", state)
    with Store(state, access="write") as store:
        model = learn(store, Config())
        assert (baseline_of(model, TUNNEL, "domain-6h") > 55_000) == (verdict == "benign")
        assert (TUNNEL in model.keys) == (verdict == "benign")
        store.models.add(model, "promoted", "A test.", 0)
        assert (flagged_next_day(store) == []) == (verdict == "benign")


def test_it_stays_withheld_after_its_evidence_has_expired(state):
    later = int(ONE_DAY.evidence_days) + 5
    with Store(state, access="write") as store:
        after_learning = [*tunnel("example.org", 100, 2 * DAY_SECONDS), *site(6, 49, seed=1)]
        record_history([batch_of(after_learning)], store, ONE_DAY)
        assert store.incidents.of_key(other := domain_key(name("example.org")))
        record_history([batch_of(site(48, later * 24, seed=2))], store, ONE_DAY)
        assert enforce_retention(store, ONE_DAY, MIDNIGHT + (later + 2) * DAY_SECONDS)
        assert store.incidents.of_key(other) == []  # Only the learning period's are kept.
        (record,) = store.incidents.of_key(TUNNEL)
        assert (store.incidents.evidence_json(record.id), record.client) == (None, None)
        assert len(store.history.windows_of(TUNNEL, 0, 2**32)) > 3000
        model = learn(store, ONE_DAY)
    assert (TUNNEL in model.keys, domain_key(name(ANTIVIRUS)) in model.keys) == (False, True)
    assert baseline_of(model, THE_CLIENT, "client-6h") < 1000


def test_the_same_logs_again_open_no_second_incident(_trained_on_it, state):
    before = incident_of(state)
    run("train", _trained_on_it[0].with_name("day.pcap"), "--state", state)
    assert incident_of(state)["id"] == before["id"]
    with Store(state) as store:
        assert TUNNEL not in store.model().keys


def test_a_replay_does_not_report_again_the_traffic_of_an_open_incident(tmp_path):
    write_capture(
        tmp_path / "first.pcap",
        sorted(
            [*site(20, most_names=20), *tunnel("t.example.com", 900, 7200, 11, client=INFECTED)]
        ),
    )
    run("train", tmp_path / "first.pcap", "--state", state := tmp_path / "state")
    for count, expected in ((1, []), (300, ["example.com"])):
        write_capture(
            later := tmp_path / "later.pcap",
            tunnel("t.example.com", count, 21 * 3600, seed=1, client=INFECTED),
        )
        events = json_lines("replay", later, "--state", state)
        assert [e["dnsguard"]["domains"][0] for e in events[:1]] == expected
