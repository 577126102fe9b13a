import json
import os

import numpy as np
import pytest

from dnsguard.kernels import INTERPRETED
from dnsguard.records import QUERY, Batch, _pack_text
from tests.ingest import writers
from tests.ingest.frames import IPV4, ask, pcap
from tests.ingest.test_capture import WRAPPINGS
from tests.ingest.test_logs import LOOKUPS
from tests.ingest.test_reassembly import STREAM, piece, segment
from tests.support import ROOT, run


@pytest.mark.parametrize("start", [-1, 5, 2**40])
def test_a_read_out_of_bounds_raises(start):
    rows = np.zeros(1, QUERY)
    rows["start"], rows["name_length"] = start, 4
    with pytest.raises(IndexError):
        Batch.join([Batch(rows, np.zeros(8, np.uint8))])


@pytest.mark.skipif(INTERPRETED, reason="only compiled kernels have signatures")
@pytest.mark.parametrize("text", [np.zeros(8, np.int64), np.zeros(8, np.uint8)[::2]])
def test_an_array_of_another_layout_is_refused(text):
    with pytest.raises(TypeError):
        _pack_text(np.zeros(0, QUERY), text, np.zeros(8, np.uint8))


def test_a_cache_that_cannot_be_written_only_costs_time(trained_state):
    blocked = os.environ | {"XDG_CACHE_HOME": str(trained_state / "secret")}
    done = run("model", "show", "--state", trained_state, env=blocked)
    assert "antivirus.net" in done.stdout
    assert "XDG_CACHE_HOME" in done.stderr


def test_the_parsers_give_the_same_with_compilation_off(tmp_path):
    for writer in (*writers.LOGS, writers.dnstap):
        writers.write(tmp_path / writer.__name__, writer, LOOKUPS)
    frames = segment(40, STREAM[40:]), segment(0, STREAM[:40]), piece(64, 999), piece(0, 64)
    (tmp_path / "pieces").write_bytes(
        pcap([*frames, *(w(IPV4 / ask()) for w in WRAPPINGS.values())])
    )
    inputs = ROOT / "pcaps" / "iodine.pcap", tmp_path
    interpreted = run("queries", *inputs, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert interpreted.stdout == run("queries", *inputs).stdout != ""
    assert "Warning" not in interpreted.stderr


def test_a_replay_gives_the_same_evidence_with_compilation_off():
    arguments = "replay", ROOT / "pcaps" / "iodine.pcap", "--seed", 1, "--json"
    runs = run(*arguments), run(*arguments, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    compiled, interpreted = (json.loads(r.stdout.splitlines()[-1])["dnsguard"] for r in runs)
    assert "Warning" not in runs[1].stderr
    assert interpreted["features"] == pytest.approx(compiled["features"], rel=1e-4)
    for part in ("queries", "distinct_names", "subtree", "types", "names", "responses"):
        assert interpreted["evidence"][part] == compiled["evidence"][part]


@pytest.mark.parametrize("command", ["demo", "--help", "incidents list", "model show"])
def test_a_warm_command_imports_nothing_heavy(command, trained_state):
    arguments = *command.split(), *["--state", trained_state] * (" " in command)
    run(*arguments)
    imports = run(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "click" in modules
    assert not modules & {"numba", "torch", "sklearn", "pydantic"}
