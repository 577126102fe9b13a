"""A state that an earlier release wrote."""

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.times import HOUR_SECONDS
from dnsguard.core.windows import BYTES, QUERIES
from dnsguard.model.bounds import bounds_of
from dnsguard.store.store import Store
from dnsguard.train.promotion import retrain
from tests.helpers import released
from tests.helpers.support import batch_of, json_lines, pipeline, run
from tests.helpers.traffic import name, query, tunnel

pytestmark = released.each_archive

ANTIVIRUS, THEFT = domain_key(name(released.ANTIVIRUS)), domain_key(name("example.com"))
END = 18 * HOUR_SECONDS


@pytest.fixture
def state(archive, tmp_path):
    released.unpack(archive, tmp_path)
    return tmp_path


def flagged(store, *parts):
    """Return the keys that the state's model flags in the traffic that follows its history."""
    batch = batch_of(packet for part in parts for packet in part).sorted_by_time()
    detecting = pipeline(store.model(), secret=store.secret)
    return {alert.key for alert in detecting.run([batch], store.checkpoint())}


def test_it_opens_whole(state):
    (facts,) = json_lines("model", "show", "--state", state)
    assert (facts["generation"], facts["widest_covers"][0]["domain"]) == (1, released.ANTIVIRUS)
    assert "Incident kept" in run("incidents", "show", "kept", "--state", state).stdout
    with Store(state, access="write", checks_integrity=True) as store:
        assert [record.id for record in store.incidents.all()] == ["kept"]
        assert len(store.history.spans()) == 18
        assert store.history.windows_of(ANTIVIRUS, 0, 2**32)["features"][:, QUERIES].sum() == 1080
    assert json_lines("model", "show", "--state", state) == [facts]


def test_its_checkpoint_resumes_as_if_the_meter_had_never_stopped(state):
    later = batch_of([query(END + 60, f"www.{released.ANTIVIRUS}"), query(END + 90, "site0.com")])
    with Store(state, access="write") as store:
        resumed, whole = (pipeline(store.model(), secret=store.secret) for _ in range(2))
        list(resumed.run([later], store.checkpoint()))
    list(whole.run([batch_of(released.traffic()), later]))
    found, expected = (
        np.sort(each.checkpoint()["totals-domain-86400"], order="key_hash")["features"]
        for each in (resumed, whole)
    )
    assert found[:, QUERIES].max() > 1000
    assert found[:, [QUERIES, BYTES]] == pytest.approx(expected[:, [QUERIES, BYTES]], rel=1e-3)


def test_its_old_model_keeps_protecting(state):
    with Store(state, access="write") as store:
        assert not store.model().has_context
        keys = flagged(store, released.traffic(6, 18, seed=1), tunnel("example.com", 600, END, 30))
        assert (THEFT in keys, ANTIVIRUS in keys) == (True, False)
        assert flagged(store, tunnel(released.ANTIVIRUS, 200, END)) == {ANTIVIRUS}


def test_it_retrains_to_a_model_with_context(state):
    with Store(state, access="write") as store:
        old = store.model()
        assert retrain(store, Config(), 0).action == "promoted"
        new = store.model()
        assert (new.generation, new.has_context) == (2, True)
        assert set(new.keys) == set(old.keys)
        assert bounds_of(new).leak <= 1.2 * bounds_of(old).leak
        assert new.learning.expected_incidents_per_day <= 1.001 * Config().incidents_per_day
        assert flagged(store, tunnel("example.com", 600, END, 30)) == {THEFT}
