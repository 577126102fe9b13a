"""Which domains are too widely used to be blocked whole, and the reason that is given."""

import pytest

from dnsguard.config import Config
from dnsguard.core.names import name_text
from dnsguard.store.feedback import FOREVER
from dnsguard.store.store import Store
from dnsguard.triage.blocking import blocked_names
from dnsguard.triage.shared_names import SharedNames
from dnsguard.triage.verdicts import give_verdict
from tests.helpers.stored import watch
from tests.helpers.traffic import name, query, tunnel


def blocked(store, config=None):
    return set(map(name_text, blocked_names(store, config or Config())))


@pytest.mark.parametrize(("rank", "tier"), [(1, "top 10,000"), (10**6, "top million")])
def test_a_popular_domain_is_never_blocked_whole(tmp_path, caplog, rank, tier):
    (tmp_path / "top.csv").write_text(f"{rank},x9q7.com")
    watch(tmp_path / "state", tunnel("t.x9q7.com", 100), "malicious")
    with Store(tmp_path / "state") as store:
        assert blocked(store) == blocked(store, Config(popular_domains=None)) == {"x9q7.com"}
        assert blocked(store, Config(popular_domains=str(tmp_path / "top.csv"))) == {"t.x9q7.com"}
    assert f"it is in the {tier} of popular domains" in caplog.text


def test_only_a_rank_or_a_provider_counts_as_popular(tmp_path):
    with Store(tmp_path / "state", access="write") as store:
        why = SharedNames(store, Config(), {}).why
    assert "top 10,000" in why(name("wikipedia.org"))
    assert "dynamic-DNS provider" in why(name("mooo.com"))
    assert [why(name(text)) for text in ("t.wikipedia.org", "nas.lan")] == [None, None]


def test_a_benign_verdict_that_is_corrected_protects_nothing(tmp_path):
    (incident,) = watch(tmp_path / "state", tunnel("t.x9q7.com", 100), "benign")
    with Store(tmp_path / "state", access="write") as store:
        give_verdict(store, Config(), store.incidents.by_id_prefix(incident), "malicious", "", 0)
        assert [(each.first, each.last) for each in store.feedback.exclusions()] == [(0, FOREVER)]
        assert blocked(store) == {"x9q7.com"}


def test_a_domain_with_other_clients_is_not_said_to_have_a_baseline(tmp_path, caplog):
    others = [query(100 * n, "www.x9q7.com", f"10.0.0.{n}") for n in range(1, 4)]
    watch(tmp_path / "state", [*tunnel("t.x9q7.com", 200), *others], "malicious")
    with Store(tmp_path / "state", access="write") as store:
        assert blocked(store) == {"t.x9q7.com"}
        assert "3 clients with no part" in caplog.text
        store.incidents.expire(FOREVER)
        store.history.delete_between(0, FOREVER)
        assert blocked(store) == {"t.x9q7.com"}
    assert "it had other uses when it was judged" in caplog.text
    assert "baseline" not in caplog.text
