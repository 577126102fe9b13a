import bz2
import gzip
import itertools
import lzma
import os
import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from dnsguard.core.batch import QUERY, Batch
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.order.merge import MergeInput, merge_by_time
from tests.helpers.frames import ETHER, GOOD, IPV4, ask, pcap
from tests.helpers.support import ROOT, read, refusal, run
from tests.helpers.traffic import query

SAMPLE = ROOT / "pcaps" / "ordinary.pcap"


def zstandard(data, folder):
    with xopen(folder / "packed.zst", "wb", threads=0) as file:
        file.write(data)
    return (folder / "packed.zst").read_bytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress, None])
def test_compression_goes_by_content_in_files_and_pipes(tmp_path, pack):
    packed = pack(SAMPLE.read_bytes()) if pack else zstandard(SAMPLE.read_bytes(), tmp_path)
    (tmp_path / "misnamed.log.gz").write_bytes(packed)
    expected = run("queries", SAMPLE).stdout
    assert run("queries", tmp_path / "misnamed.log.gz").stdout == expected
    assert run("queries", "-", stdin=packed).stdout == expected
    assert run("queries", "/dev/stdin", stdin=packed).stdout == expected


def test_a_capture_cut_in_mid_packet_gives_its_whole_packets():
    done = run("queries", "-", stdin=pcap([GOOD] * 3)[:-5])
    assert len(done.stdout.splitlines()) == 2
    assert "cut in mid-packet" in done.stderr
    assert "3 records read, 2 used, 1 skipped (1 cut short)" in done.stderr


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_archives_joined_end_to_end_and_larger_than_any_buffer(tmp_path, pack):
    content = pcap([GOOD] * 50_000)
    (tmp_path / "joined").write_bytes(pack(content[:1000]) + pack(b"") + pack(content[1000:]))
    assert read(tmp_path / "joined")[1].used == 50_000


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
def test_a_cut_archive_gives_what_came_before(pack):
    whole = run("queries", SAMPLE).stdout
    done = run("queries", "-", stdin=pack(SAMPLE.read_bytes())[:-1500])
    assert whole.startswith(done.stdout)
    assert len(done.stdout) > len(whole) / 2
    assert "cut or damaged" in done.stderr


def test_a_lying_record_length_is_reported():
    done = run("queries", "-", stdin=pcap([GOOD]) + b"\xff" * 100)
    assert len(done.stdout.splitlines()) == 1
    assert f"damaged at byte {len(pcap([GOOD]))}" in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"dear diary", "unknown format"),
        (b"\x7fELF\2\1\1\0", "unknown format"),
        ("query".encode("utf-16"), "UTF-16"),
        (b"\x1f\x8b not gzip", "Cannot decompress"),
        (pcap([])[:10], "cut short"),
        (pcap([]), "0 records read"),
        (pcap([GOOD], link=105), "Link type 105"),
        (pcap([GOOD.replace(b"\0\x35", b"\xcf\x08")]), "set `ports`"),
        (pcap([GOOD[:50]]), "snap length"),
    ],
)
@pytest.mark.parametrize("command", ["replay", "queries"])
def test_bad_input_gets_one_line(tmp_path, command, content, cause):
    if content is not None:
        (tmp_path / "input").write_bytes(content)
    assert cause in refusal(command, tmp_path / "input")


def test_other_ports(tmp_path):
    (tmp_path / "input").write_bytes(pcap([GOOD.replace(b"\0\x35", b"\xcf\x08")]))
    assert read(tmp_path / "input", ports=[53000])[1].used == 1


def test_a_folder_of_many_files_is_merged_with_few_open(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.pcap").write_bytes(
            pcap([ETHER / IPV4 / ask(id=number)], fraction=1000 - number)
        )
    (tmp_path / "README").write_text("notes")
    (tmp_path / "conn.log").write_text("#separator \\x09\n#fields\tts\n1\n")
    os.link(tmp_path / "0.pcap", tmp_path / "latest.pcap")
    done = run(
        "queries", tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
    )
    times = [line.split("\t")[0] for line in done.stdout.splitlines()]
    assert times == [f"1000.{fraction:06}" for fraction in range(801, 1001)]
    assert done.stderr.count("2 unrelated files") == 1


def test_a_folder_with_nothing_to_read(tmp_path):
    assert "holds no DNS" in refusal("replay", tmp_path)


@given(
    sources=st.lists(
        st.lists(st.integers(100, 160), min_size=1, max_size=30), min_size=1, max_size=4
    ),
    size=st.integers(1, 8),
    lateness=st.sampled_from([1, 20, 60]),
)
def test_merging_agrees_with_sorting_however_the_batches_fall(sources, size, lateness):
    expected, merged = [], []
    for number, times in enumerate(sources):
        rows = np.zeros(len(times), QUERY)
        rows["time"], rows["port"], rows["type"] = times, number, range(len(times))
        merged.append(
            MergeInput(Batch(rows, np.zeros(0, np.uint8)).slices(size), times[0], lateness)
        )
        for place, (time, newest) in enumerate(
            zip(times, itertools.accumulate(times, max), strict=True)
        ):
            expected.append((max(time, newest - lateness), number, place))
    found = Batch.join(list(merge_by_time(merged))).rows[["port", "type"]].tolist()
    assert found == [row[1:] for row in sorted(expected)]


def test_more_files_of_one_hour_than_may_be_open(tmp_path):
    for number in range(150):
        queries = [query(number + 1000 * step, f"{number}.{step}.example.com") for step in range(3)]
        write_capture(path := tmp_path / f"{number}.pcap", queries)
        if number % 2:
            path.write_bytes(gzip.compress(path.read_bytes()))

    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    lines = run("queries", tmp_path, preexec_fn=limit_descriptors).stdout.splitlines()
    expected = [f"{number}.{step}.example.com" for step in range(3) for number in range(150)]
    assert [line.split("\t")[2] for line in lines] == expected


def test_files_that_were_left_unread_are_listed(tmp_path):
    write_capture(tmp_path / "whole.pcap", [query(0, "a.example.com"), query(1, "b.example.com")])
    (tmp_path / "cut.pcap").write_bytes((tmp_path / "whole.pcap").read_bytes()[:-5])
    (tmp_path / "notes.txt").write_text("Nothing of DNS.\n")
    list(inputs := Inputs([tmp_path]))
    assert inputs.files == [str(tmp_path / "cut.pcap"), str(tmp_path / "whole.pcap")]
    assert "cut in mid-packet" in inputs.unread.pop(str(tmp_path / "cut.pcap"))
    assert "unknown format" in inputs.unread.pop(str(tmp_path / "notes.txt"))
    assert not inputs.unread
