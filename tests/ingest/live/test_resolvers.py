"""Real resolvers, with a real tunnel through them, read in every way that they can be."""

import random
import time

import pytest
import yaml

from tests.helpers.lab import INSIDE, OUTSIDE, Daemon, Lab, stop, wait_for, what_is_missing
from tests.helpers.support import json_lines, read

MISSING = what_is_missing(
    *("iodine", "iodined", "dns2tcpd", "socat", "curl", "tcpdump", "suricata"),
    *("unbound", "named", "dnsmasq", "dig"),
)
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")

ATTACKER = "10.53.0.3"  # The only server that any of the resolvers is told of.


def unbound(folder, tap, port=53):
    (folder / "unbound.conf").write_text(
        f"""server:
        interface: {OUTSIDE}@{port}
        outgoing-interface: {OUTSIDE}
        access-control: 10.53.0.0/24 allow
        username: ""
        chroot: ""
        pidfile: ""
        module-config: iterator
        logfile: {folder}/queries.log
        log-queries: yes
        log-replies: yes
        forward-zone:
        name: .
        forward-addr: {ATTACKER}
        dnstap:
        dnstap-enable: yes
        dnstap-socket-path: {tap}
        dnstap-log-client-query-messages: yes
        dnstap-log-client-response-messages: yes
        dnstap-log-forwarder-query-messages: yes
        """
    )
    return "unbound", "-d", "-c", folder / "unbound.conf"


def bind(folder, tap):
    (folder / "named.conf").write_text(
        f"""options {{
            directory "{folder}"; pid-file none; session-keyfile none;
            listen-on {{ {OUTSIDE}; }}; listen-on-v6 {{ none; }}; query-source address {OUTSIDE};
            forward only; forwarders {{ {ATTACKER}; }}; dnssec-validation no; querylog yes;
            dnstap {{ all; }}; dnstap-output {"unix" if tap.is_socket() else "file"} "{tap}";
        }};
        controls {{ }};
        logging {{
            channel log {{ file "queries.log"; print-time yes; print-category yes; }};
            category default {{ log; }};
        }};
        """
    )
    return "named", "-f", "-n", 1, "-c", folder / "named.conf"


def dnsmasq(folder, _):
    return (
        *("dnsmasq", "--keep-in-foreground", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
        *("--user=root", "--pid-file=", "--bind-interfaces", f"--listen-address={OUTSIDE}"),
        *(f"--server={ATTACKER}@{OUTSIDE}", "--log-queries=extra"),
        f"--log-facility={folder}/queries.log",
    )


def eve_of(lab, capture):
    settings = {
        "outputs": [
            {"eve-log": {"enabled": True, "filename": "eve.json", "types": ["dns", "flow"]}}
        ],
        "app-layer": {"protocols": {"dns": {"udp": {"enabled": True}}}},
        "unix-command": {"enabled": False},
    }
    (lab.folder / "suricata.yaml").write_text(f"%YAML 1.1\n---\n{yaml.dump(settings)}")
    lab.outside.run(
        *("suricata", "-c", lab.folder / "suricata.yaml", "-r", capture, "-l", lab.folder),
        *("--runmode", "single", "--disable-detection", "-k", "none"),
    )
    return lab.folder / "eve.json"


def incidents(events):
    events = [event for event in events if event["event"]["action"] == "incident-opened"]
    domains = (e.get("dns", {}).get("question", {}).get("registered_domain") for e in events)
    return [(domain, event["source"]["ip"]) for domain, event in zip(domains, events, strict=True)]


@pytest.mark.parametrize("resolver", [unbound, bind, dnsmasq])
@pytest.mark.parametrize(
    "start",
    [pytest.param(Lab.start_dns2tcp, marks=pytest.mark.slow), Lab.start_iodine],
    ids=["dns2tcp", "iodine"],
)
def test_one_tunnel_opens_the_same_incident_each_way(lab, start, resolver):
    log, tap, capture = (lab.folder / name for name in ("queries.log", "dnstap", "all.pcap"))
    daemons = {"the log, live": Daemon(lab, sources=["--follow", log])}
    if resolver is unbound:
        daemons["dnstap, live"] = Daemon(lab, sources=["--dnstap", tap], port=9854)
    daemons["packets, live"] = Daemon(lab, sources=["--interface", "any"], port=9855)
    lab.outside.run("ip", "address", "add", ATTACKER, "dev", "lo")
    tcpdump = lab.outside.start(
        *("tcpdump", "-Uni", "any", "-y", "LINUX_SLL", "-Z", "root", "-w", capture, "port 53")
    )
    wait_for(capture.exists)
    server = lab.outside.start(*resolver(lab.folder, tap))
    wait_for(lambda: lab.outside.is_listening(53))

    secret = random.Random(0).randbytes(8000)
    assert start(lab, "t.example.com", ATTACKER)(secret) == secret
    lab.inside.run("ip", "link", "set", "va", "down")
    time.sleep(1.5)  # tcpdump hands over its last packets after a second.
    for process in (server, tcpdump, *(daemon.process for daemon in daemons.values())):
        stop(process)

    files = {"packets": capture, "the log": log, "EVE": eve_of(lab, capture)}
    files |= {"dnstap": tap} if resolver is bind else {}
    found = {way: incidents(json_lines("replay", path, "--seed", 1)) for way, path in files.items()}
    found |= {way: incidents(daemon.events()) for way, daemon in daemons.items()}
    expected = {way: [("example.com", INSIDE)] for way in found}
    if (start, resolver) == (Lab.start_iodine, dnsmasq):  # It logs no name that has a high byte.
        expected["the log"] = expected["the log, live"] = [(None, INSIDE)]
    if (start, resolver) == (Lab.start_iodine, unbound) and b".& " in log.read_bytes():
        # It logs the longest names without their last label, and the whole ones join that incident.
        expected["the log"] = expected["the log, live"] = [("example.\\038", INSIDE)]
    assert found == expected
    assert read(capture)[1].skipped()["forwarded"] > 30


def test_two_resolvers_send_to_one_listener(lab):
    daemon = Daemon(lab, sources=["--dnstap", tap := lab.folder / "dnstap"])
    for port, command in ((53, bind(lab.folder, tap)), (5300, unbound(lab.folder, tap, 5300))):
        lab.outside.start(*command)
        wait_for(lambda port=port: lab.outside.is_listening(port))
    time.sleep(1)  # A resolver drops what it logs before it has connected.
    for port in (53, 5300):
        lab.inside.run("dig", f"@{OUTSIDE}", "-p", port, "-c", "CH", "-t", "TXT", "version.bind")
    daemon.reaches("dnsguard_queries_total", 2)
    daemon.reaches('dnsguard_records_skipped_total{reason="response"}', 2)
