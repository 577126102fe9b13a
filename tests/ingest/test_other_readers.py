"""The same questions as each format's own reader gives, on other projects' files too."""

import json
import re
import shutil
import subprocess
from collections import Counter

import pytest
from xopen import xopen

from dnsguard.core.batch import QUESTION
from dnsguard.core.names import labels_of
from dnsguard.errors import InputError
from tests.helpers.frames import IPV4, WRAPPINGS, ask, pcap
from tests.helpers.support import read, real_files


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def content(path):
    with xopen(path, "rb", threads=0) as file:
        return file.read()


def ours(path):
    try:
        batch, _ = read(path, ports=[53, 53000], keeps_duplicates=True)
    except InputError:
        return Counter()
    found = batch[batch.rows["content"] == QUESTION].names()
    return Counter(b".".join(labels_of(name)).decode() or "<Root>" for name in found)


def tsharks(capture):
    options = (
        "-n -r - -d udp.port==53000,dns -d tcp.port==53000,dns -T fields -E aggregator=| "
        "-d mpls.label==99,pwethcw -d mpls.label==98,pwethnocw "
        "-e dns.qry.name -Y dns.flags.response==0&&!llmnr&&!mdns&&!icmp&&!icmpv6"
    )
    done = subprocess.run(
        ["tshark", *options.split()], input=capture, capture_output=True, check=True
    )
    return Counter(re.findall(r"[^|\n]+", done.stdout.decode()))


@needs("tshark")
def test_tshark_reads_the_wrappings_of_these_tests_alike(tmp_path):
    frames = [wrap(IPV4 / ask(f"{name}.example.com")) for name, wrap in WRAPPINGS.items()]
    (tmp_path / "input").write_bytes(pcap(frames))
    assert ours(tmp_path / "input") == tsharks(pcap(frames)) != Counter()


@needs("tshark")
@pytest.mark.parametrize("path", real_files("formats/*/*.pcap*", "formats/zeek/encap/*"))
def test_captures(path):
    found, expected = ours(path), tsharks(content(path))
    if path.name == "dnso1tcp-bighole.pcap":  # tshark never finds its place again after the hole.
        assert found > expected
    else:
        assert found == expected


@needs("dnstap-read")
@pytest.mark.parametrize("path", real_files("formats/**/*.dnstap", "formats/*/*.fstrm"))
def test_dnstap(path):
    lines = subprocess.run(["dnstap-read", path], capture_output=True, text=True).stdout
    assert ours(path) == Counter(re.findall(r" .Q .* (\S+)/IN/", lines)) != Counter()


@pytest.mark.parametrize("path", real_files("formats/korving-resolver-logs/*.xz"))
def test_resolver_logs(path):
    expected = re.findall(r": query(?::|\[\w+\]) (\S+) ", content(path).decode())
    assert ours(path) == Counter(expected) != Counter()


@pytest.mark.parametrize("path", real_files("formats/zeek-logs/json-*/*"))
def test_zeek_json(path):
    records = map(json.loads, content(path).splitlines())
    expected = (r["query"] or "<Root>" for r in records if r["id.resp_p"] == 53 and "query" in r)
    assert ours(path) == Counter(expected) != Counter()
