"""What `incidents rpz` blocks, as BIND reads it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from dnsguard.store.feedback import FOREVER
from dnsguard.store.store import Store
from tests.helpers.stored import watch
from tests.helpers.support import run
from tests.helpers.traffic import ANTIVIRUS, query, tunnel

pytestmark = pytest.mark.skipif(not shutil.which("named-checkzone"), reason="needs named-checkzone")

DAY = 86_400


def zone_of(state):
    """The names that are blocked with all below them, and what was said of the others."""
    done = run("incidents", "rpz", "--state", state)
    Path(path := f"{state}.zone").write_text(done.stdout)
    command = "named-checkzone", "-D", "-i", "none", "-k", "fail", "rpz.test", path
    dump = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    owners = {x.split()[0].removesuffix(".rpz.test.") for x in dump.splitlines() if "CNAME" in x}
    names = {owner for owner in owners if not owner.startswith("*.")}
    assert owners - names == {f"*.{name}" for name in names}
    return names, done.stderr


def expire_evidence(state):
    with Store(state, access="write") as store:
        store.incidents.expire(FOREVER)


def test_a_tunnel_under_a_shared_parent_blocks_only_its_subtree(tmp_path):
    subtrees = {
        "d111.cloudfront.net",
        "t.evil.duckdns.org",
        "evil.s3.dualstack.us-east-1.amazonaws.com",
        "t.11.in-addr.arpa",
    }
    packets = [
        packet
        for host, subtree in enumerate(sorted(subtrees))
        for packet in tunnel(subtree, 200, client=f"10.0.0.{host}")
    ]
    watch(state := tmp_path / "state", packets, "malicious")
    names, said = zone_of(state)
    assert names == subtrees
    assert "cloudfront.net is left out" in said
    assert "Public Suffix List" in said


def test_a_domain_that_is_the_attackers_alone_is_blocked_whole_for_good(trained_state):
    """Many hosts may be infected, and an analyst may look the domain up."""
    infected = [f"192.168.3.{host}" for host in range(5)]
    packets = [
        *(p for ip in infected for p in tunnel("t.x9evil.com", 60, 2 * DAY, seed=ip, client=ip)),
        *tunnel("bare.co.uk", 100, 2 * DAY),
        query(2 * DAY + 100, "www.x9evil.com", "192.168.9.9"),
    ]
    watch(trained_state, packets, "malicious")
    assert zone_of(trained_state)[0] == {"x9evil.com", "bare.co.uk"}
    expire_evidence(trained_state)
    assert zone_of(trained_state)[0] == {"x9evil.com", "bare.co.uk"}


def test_a_domain_that_the_site_uses_is_never_blocked_whole(trained_state):
    """The antivirus has one client, so the verdict ends its baseline."""
    subtrees = {"t.site1.com", f"t.{ANTIVIRUS}"}
    packets = [packet for subtree in subtrees for packet in tunnel(subtree, 2000, 2 * DAY)]
    packets += tunnel(f"av.{ANTIVIRUS}", 400, 2 * DAY - 300, gap=60, size=20)
    watch(trained_state, packets, "malicious")
    assert zone_of(trained_state)[0] == subtrees
    expire_evidence(trained_state)
    assert zone_of(trained_state)[0] == subtrees
    run("forget", "t.site1.com", "--state", trained_state)
    assert zone_of(trained_state)[0] == {f"t.{ANTIVIRUS}"}


def test_other_clients_protect_a_domain_before_it_has_a_baseline(tmp_path):
    """Its busiest name is charged more than the tunnel, and is not taken for one."""
    busy = [query(n / 100, "www.shop.com", f"10.0.{n % 200}.1") for n in range(30_000)]
    watch(state := tmp_path / "state", [*busy, *tunnel("t.shop.com", 70, 200)], "malicious")
    assert zone_of(state)[0] == {"t.shop.com"}
    expire_evidence(state)
    assert zone_of(state)[0] == {"t.shop.com"}


def test_each_subtree_of_one_parent_follows_its_own_latest_verdict(tmp_path):
    state = tmp_path / "state"
    watch(state, [*tunnel("a.duckdns.org", 300), *tunnel("b.duckdns.org", 60, 100)], "malicious")
    watch(state, tunnel("c.duckdns.org", 100, 1000), "malicious")
    watch(state, tunnel("ours.duckdns.org", 100, 2000), "benign")
    assert zone_of(state)[0] == {"a.duckdns.org", "b.duckdns.org", "c.duckdns.org"}
    watch(state, tunnel("b.duckdns.org", 2000, 3000, seed=1), "exercise")
    names, said = zone_of(state)
    assert names == {"a.duckdns.org", "c.duckdns.org"}
    assert "closed as exercise" in said


def test_a_subtree_is_as_deep_as_the_tunnel_and_no_deeper(tmp_path):
    tenants = [p for who in "ab" for p in tunnel(f"{who}.users.eu.org", 100, client="10.0.0.1")]
    sessions = [p for n in range(30) for p in tunnel(f"s{n}.t.duckdns.org", 50, 5 * n)]
    watch(state := tmp_path / "state", [*tenants, *sessions], "malicious")
    assert zone_of(state)[0] == {"a.users.eu.org", "b.users.eu.org", "t.duckdns.org"}


def test_what_cannot_be_blocked_safely_is_left_out_with_the_reason(tmp_path):
    packets = [
        *tunnel("cloudfront.net", 200, client="10.0.0.1"),
        *(query(n / 100, "d1.cloudfront.net", "192.168.2.1") for n in range(5000)),
        *tunnel("s3.amazonaws.com", 200, client="10.0.0.2"),
        *(query(n / 10, "co.uk", type=300 + 7 * n) for n in range(1500)),
        *(query(n, "x.com", "10.0.0.9", option=bytes([n]) * 200) for n in range(30)),
    ]
    watch(state := tmp_path / "state", packets, "malicious")
    names, said = zone_of(state)
    assert names == set()
    for subject in ("cloudfront.net", "s3.amazonaws.com", "co.uk", "Client 10.0.0.9"):
        assert f"{subject} is left out" in said
