"""What `check` says of local zones and of the ranking."""

import json

import pytest

from dnsguard.config import Config
from dnsguard.core.names import name_text
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.store.store import Store
from dnsguard.triage.sensor_check import SensorCheck
from dnsguard.triage.zone_suggestions import ZoneSuggestions
from tests.helpers.local_traffic import IPV6_ZONE, controller_look_ups, ipv6_look_ups, look_ups
from tests.helpers.stored import watch
from tests.helpers.support import batch_of, run
from tests.helpers.traffic import query, site, tunnel

PUBLIC_CLIENTS = [f"198.18.7.{host}" for host in range(1, 4)]
OWN_NETWORK = [query(0, "www.a.com", ip) for ip in PUBLIC_CLIENTS] + look_ups(PUBLIC_CLIENTS)


def asked_by_three(*names):
    return [query(30 * n, text, f"10.0.1.{n}") for n in range(3) for text in names]


def checked(folder, packets, config, status=0):
    """The level and the message of each finding, by subject."""
    write_capture(folder / "capture", sorted(packets))
    (folder / "config").write_text(f"state: {folder}/state\noutputs: {{stdout: false}}\n{config}")
    done = run("check", folder / "capture", "--config", folder / "config", "--json", status=status)
    found = {}
    for line in map(json.loads, done.stdout.splitlines()):
        found.setdefault(line["check"], []).append((line["level"], line["message"]))
    return found


@pytest.mark.parametrize(
    ("packets", "zones"),
    [
        (controller_look_ups("AD.example.com"), ["ad.example.com"]),
        (controller_look_ups("ad.example.com", clients=2), []),
        (controller_look_ups("ad.example.com", server="198.51.100.1"), []),
        (controller_look_ups("co.uk") + controller_look_ups(""), []),
        (controller_look_ups("eu.listed.example.com"), []),
        (controller_look_ups("a\x1b[2J;.example.com"), ["a\\027[2j\\059.example.com"]),
        (OWN_NETWORK, ["7.18.198.in-addr.arpa"]),
        (look_ups(f"198.18.7.{host}" for host in range(256)), []),
        (ipv6_look_ups(), [IPV6_ZONE]),
        (ipv6_look_ups()[:5], []),
        (asked_by_three("nas.acme.internal", "a.lan", "b.lan"), ["lan", "acme.internal"]),
        (site(1), []),
    ],
)
def test_the_zones_that_traffic_suggests(packets, zones):
    config = Config(local_zones=("listed.example.com",), pseudonyms=True)
    found = ZoneSuggestions(config)
    SensorCheck(config, found).add([batch_of(sorted(packets))])
    assert list(map(name_text, found.found())) == zones


def test_check_suggests_zones_from_the_sample_and_the_history_with_a_warning(tmp_path):
    watch(tmp_path / "state", OWN_NETWORK)
    found = checked(tmp_path, controller_look_ups("ad.example.com"), "")["zone"]
    assert [text.split()[0] for _, text in found] == ["ad.example.com", "7.18.198.in-addr.arpa"]
    assert all("confirm that your resolver answers the zone itself" in text for _, text in found)
    listed = "local_zones: [example.com, 18.198.in-addr.arpa]"
    assert "zone" not in checked(tmp_path, controller_look_ups("ad.example.com"), listed)


def test_a_zone_that_was_judged_malicious_is_not_suggested(tmp_path):
    watch(tmp_path / "state", ipv6_look_ups(), "malicious")
    with Store(tmp_path / "state") as store:
        (zones := ZoneSuggestions(Config())).add_history(store)
    assert zones.found() == {}


def test_check_reports_an_unreadable_ranking_and_goes_on(tmp_path):
    found = checked(tmp_path, tunnel("a.com", 5), "popular_domains: absent.csv", status=1)
    ((level, text),) = found["popularity"]
    assert (level, found["traffic"][0][0]) == ("fail", "ok")
    assert f"{tmp_path}/absent.csv as popular_domains: No such file" in text
