"""The shipped starter, and the command that rebuilds it."""

import json
import subprocess
import sys

import numpy as np
import pytest

from dnsguard.core.keys import DOMAIN, domain_key
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from tests.helpers.support import VIEWS, batch_of, pipeline
from tests.helpers.traffic import LISTED, name, site, tunnel


def build(*arguments):
    command = [sys.executable, "-m", "dnsguard.train.starter", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def texts_in(value):
    """Return every string among the values of some JSON."""
    if isinstance(value, dict | list):
        return set().union(*map(texts_in, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, str) else set()


def assert_holds_no_name(path):
    with np.load(path) as file:
        header = json.loads(file["header"].tobytes())
        assert not any(file[part].any() for part in file if part != "header")
    words = {word for v in VIEWS.values() for word in (v.name, v.key, *v.features)}
    assert texts_in(header) <= words | {"day", ""}
    assert not any(part for part in header["learning"].values() if isinstance(part, dict))


def flagged(packets, model=None):
    return [alert.key for alert in pipeline(model).run([batch_of(packets)]) if alert.opens]


def test_the_shipped_starter_holds_no_name():
    assert_holds_no_name(STARTER_PATH)


def test_the_shipped_starter_is_a_net_that_meets_its_target():
    starter = Model.load(STARTER_PATH)
    bounds = bounds_of(starter)
    assert (starter.has_context, starter.learning.is_starter) == (True, True)
    assert bounds.leak <= 1500
    assert bounds.leak < bounds.tiers["top-million"] < bounds.tiers["top-10k"] < 2e6
    for rule in (rule for rule in starter.rules if rule.context_net):
        assert rule.context_net(rule.context_net.reference_contexts()) == pytest.approx(
            rule.tier_rooms
        )


def test_the_shipped_starter_flags_a_small_theft_only_under_an_unlisted_domain():
    assert flagged(tunnel("example.com", 20, gap=30)) == [domain_key(name("example.com"))]
    assert flagged(tunnel("example.com", 5, gap=30)) == []
    assert flagged(tunnel(LISTED, 20, gap=30)) == []
    assert flagged(tunnel(LISTED, 400)) == [domain_key(name(LISTED))]


def test_the_command_builds_a_starter_that_keeps_its_budget(site_day, tmp_path):
    shipped, out = STARTER_PATH.read_bytes(), tmp_path / "starter.npz"
    done = build(site_day, "--out", out, "--domain-budget", 4, "--client-budget", 2)
    assert done.returncode == 0, done.stderr
    assert STARTER_PATH.read_bytes() == shipped
    assert_holds_no_name(out)

    built = Model.load(out)
    assert [r.view for r in built.rules] == [r.view for r in Model.load(STARTER_PATH).rules]
    assert (built.has_context, built.learning.is_starter) == (True, True)
    run = pipeline(built)
    list(run.run([batch_of(site(24))]))
    assert 0 < run.stats().expected_alerts <= 4 + 2
    assert [key[0] for key in flagged(tunnel("example.com", 2000, gap=30), built)] == [DOMAIN]


def test_the_command_refuses_less_than_a_day(tmp_path):
    write_capture(capture := tmp_path / "short.pcap", site(3))
    done = build(capture, "--out", tmp_path / "starter.npz")
    assert (done.returncode, "20 hours of traffic" in done.stderr) == (1, True)
    assert not (tmp_path / "starter.npz").exists()
