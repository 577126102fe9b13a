import codecs
import json
from dataclasses import asdict, fields

import pytest
import yaml

from dnsguard.config import Config, load_config
from dnsguard.errors import InputError
from dnsguard.evaluate.comparison import PAPER_VIEW
from tests.helpers.support import ROOT, refusal

ALLOWANCE = "allowances: [{{suffix: a.com, reason: Ours, {}}}]"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def test_the_example_of_allowances_is_valid(tmp_path):
    (tmp_path / "config").write_text(f"allowances: {ROOT}/configs/allowances.yaml")
    config = load_config(tmp_path / "config")
    (allowance,) = config.allowances
    assert (allowance.daily_bytes(), allowance.ends_at()) == (200_000, 4_086_547_200)
    assert list(map(str, config.networks_of(allowance.clients))) == ["192.0.2.0/28"]


def test_a_site_may_list_zones_that_nobody_else_can_own(tmp_path):
    zones = "corp", "lan", "home.arpa", "example.co.uk", "www.ck", "2.0.192.in-addr.arpa"
    (tmp_path / "config").write_text(f"local_zones: [{', '.join(zones)}]")
    assert load_config(tmp_path / "config").local_zones == zones


def test_only_a_list_of_the_earlier_default_views_gains_those_of_new_names(tmp_path):
    earlier = [asdict(view) for view in Config.views if not view.is_of_new_names]
    for listed, expected in ((earlier, 8), (earlier[:5], 5)):
        (tmp_path / "config").write_text(json.dumps({"views": listed}))
        assert len(load_config(tmp_path / "config").views) == expected


def test_a_ranking_is_found_beside_the_configuration(tmp_path):
    (tmp_path / "config").write_text("popular_domains: top.csv")
    assert load_config(tmp_path / "config").popular_domains == str(tmp_path / "top.csv")


def test_the_commented_file_shows_every_default():
    path = ROOT / "configs" / "dnsguard.yaml"
    assert load_config(path) == Config()
    assert set(yaml.safe_load(path.read_text())) == {field.name for field in fields(Config)}
    assert load_config(ROOT / "configs" / "paper.yaml").views == (PAPER_VIEW,)


@pytest.mark.parametrize(
    "content",
    [
        b"phi: 0.01\nincidents_per_day: null\n",
        codecs.BOM_UTF8 + b"\r\nphi: 1e-2\r\n\r\nincidents_per_day: ~",
        "phi: .01  # café\nincidents_per_day: null".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    assert load_config(tmp_path / "config") == Config(phi=0.01, incidents_per_day=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("incident_per_day: 3", "'incident_per_day'.*nearest valid one is 'incidents_per_day'"),
        ("views: [{name: a, key: domain, second: 20}]", "'views.0.second'.*'seconds'"),
        ("views: [{name: a, key: domain}]", "'views.0.seconds' is missing"),
        ("views: [{name: a, key: domain, seconds: 7}]", "views.0: seconds must be"),
        ("views: [{name: a, key: host, seconds: 20}]", "'views.0.key'.*'domain' or 'client'"),
        ("views: []", "views must list"),
        ("phi: 5%", "'phi' is '5%'.*number"),
        ("phi: yes", "'phi' is True"),
        ("phi: 5", "phi must be"),
        ("learning_hours: .nan", "learning_hours"),
        ("ports: 53", "'ports'"),
        ("resolvers: [dns.example.com]", "resolvers must"),
        *(
            (f"local_zones: [ad.example.com, '{zone}']", "it is a public suffix")
            for zone in ("com", "CO.UK.", "*.com", "in-addr.arpa", "ip6.arpa", "arpa", "za", "a.ck")
        ),
        ("local_zones: ['.']", "must not list the root"),
        ("local_zones: [10.0.0.0/8]", "local_zones must list domain names"),
        ("popular_domains: ''", "must be tranco, a file or null"),
        ("timezone: Mars/Olympus", "timezone must be a name"),
        ("dnstap: ['localhost:']", "dnstap must be a socket's path, or HOST:PORT"),
        ("interface: 5", "the key 'interface' is 5"),
        ("metrics: localhost", "metrics must be HOST:PORT"),
        ("phi: 0.1\nphi: 0.2", "'phi' is set again on line 2"),
        ("incidents_per_day:", "'incidents_per_day' has no value"),
        ("phi:0.1", "key: value"),
        ("phi: [", "not valid YAML"),
        ("outputs: {webhok: x}", "'outputs.webhok'.*'webhook'"),
        ("outputs: {syslog: 'siem:514'}", "tcp://HOST:PORT"),
        ("allowances: absent.yaml", "Cannot read .*absent.yaml"),
        (ALLOWANCE.format("bytes_per_day: '1,5 kB'"), "like 50000 or 50 kB"),
        (ALLOWANCE.format("bytes_per_day: 1, expires: 01/02/2027"), "like 2026-01-31"),
        (ALLOWANCE.format("bytes_per_day: 1, clients: [ofice]"), "a role: 'ofice'"),
        (
            ALLOWANCE.format("bytes_per_day: 1, expiry: 2027-01-01"),
            "nearest valid one is 'expires'",
        ),
        pytest.param("#" * 2**20 + "\n", "over 1 MiB", id="long"),
        pytest.param("[" * 10**5, "not valid YAML", id="deep"),
        pytest.param(ALIAS_BOMB, "aliases make it too large", id="aliases"),
    ],
)
def test_a_bad_key_is_named(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config")


@pytest.mark.parametrize(
    ("text", "interfaces"),
    [
        ("", ["any"]),
        ("interface: eth0", ["eth0"]),
        ("interface: [eth0, eth1]\nfollow: dns.log", ["eth0", "eth1"]),
        ("follow: [dns.log]", []),
        ("dnstap: '[::1]:6000'", []),
    ],
)
def test_it_captures_everywhere_only_if_it_has_no_other_source(tmp_path, text, interfaces):
    (tmp_path / "config").write_text(text)
    assert load_config(tmp_path / "config").interfaces() == interfaces


@pytest.mark.parametrize(
    "command",
    ["demo", "run", "replay x", "train x", "queries x", "windows x", "evaluate x", "model show"],
)
def test_every_command_takes_a_configuration(tmp_path, command):
    (tmp_path / "config").write_text("phy: 0.1")
    assert "'phi'" in refusal(*command.split(), "--config", tmp_path / "config")
