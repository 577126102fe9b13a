"""The documented walk-through, and the alert rules, with the real programs."""

import json
import random
import re
import shlex
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers.lab import INSIDE, Daemon, Lab, send, stop, wait_for, what_is_missing
from tests.helpers.support import ROOT, json_lines, run
from tests.helpers.traffic import query, tunnel

MISSING = what_is_missing(
    "iodine", "tcpreplay", "prometheus", "promtool", "prometheus-alertmanager"
)
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


def test_the_walk_through(lab):
    section = (ROOT / "docs" / "triage.md").read_text().split("## ")[1]
    steps = iter(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    daemon = Daemon(lab)

    def opened():
        return [e for e in daemon.events() if e["event"]["action"] == "incident-opened"]

    def next_step():
        lines = next(steps).replace("ID", opened()[-1]["dnsguard"]["incident"]["id"]).splitlines()
        return "".join(run(*shlex.split(line)[1:-1], daemon.state).stdout for line in lines)

    def antivirus(seed):
        send(lab, tunnel("av.example.com", 100, size=20, seed=seed, type=16), "--pps", 100)

    antivirus(0)
    wait_for(opened)
    assert re.search(r"Subtree +av.example.com, with 100%", next_step())
    next_step()
    antivirus(1)
    antivirus(2)
    assert "below the threshold, which a benign verdict had raised" in next_step()
    assert len(opened()) == 1

    secret = random.Random(0).randbytes(20_000)
    assert lab.start_iodine("t.example.com")(secret) == secret
    (real,) = wait_for(lambda: opened()[1:])
    assert (real["dns"]["question"]["registered_domain"], real["source"]["ip"]) == (
        "example.com",
        INSIDE,
    )
    (shown,) = json_lines(
        "incidents", "show", real["dnsguard"]["incident"]["id"], "--state", daemon.state
    )
    assert shown["dnsguard"]["evidence"]["subtree"]["name"] == "t.example.com"
    assert shown["dnsguard"]["evidence"]["responses"]["count"] > 100
    assert re.findall(r"\*\.(\S+) CNAME", next_step()) == ["t.example.com"]
    assert next(steps, None) is None


def test_the_rules_pass_their_own_tests():
    subprocess.run(["promtool", "test", "rules", ROOT / "tests" / "alerts.yaml"], check=True)


def test_a_tunnel_and_a_silent_link_reach_alertmanager_and_the_dashboard_has_data(lab):
    # The shipped rules, with seconds for minutes.
    rules = re.sub(r"(\d)m\b", r"\1s", (ROOT / "configs" / "alerts.yaml").read_text())
    (lab.folder / "alerts.yaml").write_text(rules)
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["alerts.yaml"],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": ["127.0.0.1:9093"]}]}]},
        "scrape_configs": [
            {"job_name": "dnsguard", "static_configs": [{"targets": ["127.0.0.1:9853"]}]}
        ],
    }
    (lab.folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    (lab.folder / "manager.yaml").write_text("{route: {receiver: a}, receivers: [{name: a}]}")
    Daemon(lab)
    write_capture(lab.folder / "hum.pcap", [query(0, "www.example.org")])
    hum = lab.inside.start(
        "tcpreplay", "-i", "va", "--pps", 5, "--loop", 0, lab.folder / "hum.pcap"
    )
    lab.outside.start(
        *("prometheus-alertmanager", f"--config.file={lab.folder}/manager.yaml"),
        *(f"--storage.path={lab.folder}/manager", "--cluster.listen-address="),
        "--web.listen-address=127.0.0.1:9093",
    )
    lab.outside.start(
        *(
            "prometheus",
            f"--config.file={lab.folder}/prometheus.yaml",
            "--rules.alert.resend-delay=1s",
        ),
        *(f"--storage.tsdb.path={lab.folder}/tsdb", "--web.listen-address=127.0.0.1:9090"),
    )

    def get(path):
        page = lab.outside.run(
            "curl", "-sf", "--noproxy", "*", f"http://127.0.0.1:{path}", check=False
        )
        return json.loads(page.stdout or "{}")

    def result(expression):
        return (
            get(f"9090/api/v1/query?{urlencode({'query': expression})}")
            .get("data", {})
            .get("result")
        )

    def firing():
        return {alert["labels"]["alertname"] for alert in get("9093/api/v2/alerts")}

    wait_for(lambda: result("count_over_time(dnsguard_queries_total[1m]) > 6"), 60)
    assert not firing() & {"DnsguardIncident", "DnsguardNoQueries"}
    lab.start_iodine("t.example.com")(random.Random(0).randbytes(5000))
    wait_for(lambda: "DnsguardIncident" in firing())
    assert "DnsguardNoQueries" not in firing()
    stop(hum)
    lab.inside.run("ip", "link", "set", "va", "down")
    wait_for(lambda: "DnsguardNoQueries" in firing())

    panels = json.loads((ROOT / "configs" / "dashboard.json").read_text())["panels"]
    for expression in (target["expr"] for panel in panels for target in panel["targets"]):
        assert result(expression.replace("$instance", ".*").replace("$__rate_interval", "1m"))
    for metric in set(re.findall(r"dnsguard_\w+", rules)) - {"dnsguard_sensor_healthy"}:
        assert result(metric), metric
