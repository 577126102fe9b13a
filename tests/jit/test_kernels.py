import json
import os
import socket
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest

from dnsguard.core.batch import QUERY, Batch, _pack_text
from dnsguard.fleet.forwarder import BATCH_SECONDS
from dnsguard.jit import INTERPRETED
from tests.helpers import log_writers
from tests.helpers.frames import IPV4, WRAPPINGS, ask, pcap
from tests.helpers.lab import wait_for
from tests.helpers.log_writers import LOOKUPS
from tests.helpers.segments import STREAM, piece, segment
from tests.helpers.support import ROOT, json_lines, run
from tests.helpers.traffic import tunnel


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


def test_the_parsers_give_the_same_with_compilation_off(tmp_path):
    for writer in (*log_writers.LOGS, log_writers.dnstap):
        log_writers.write(tmp_path / writer.__name__, writer, LOOKUPS)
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


def imported_by(*arguments):
    imports = run(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "click" in modules
    return modules


def test_a_replay_imports_neither_the_learners_nor_the_configuration_checker():
    assert not imported_by("demo") & {"torch", "sklearn", "pydantic"}


def test_a_command_that_needs_no_kernel_does_not_import_numba(tmp_path):
    with tarfile.open(ROOT / "tests" / "states" / "0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    state = "--state", next(tmp_path.rglob("state.db")).parent
    incident = json_lines("incidents", "list", *state)[0]["id"]
    backup, model = tmp_path / "backup.zip", tmp_path / "model.npz"
    for arguments in (
        ["--help"],
        ["incidents", "list", *state],
        ["incidents", "show", incident, *state],
        *(["model", command, *state] for command in ("show", "list", "pin", "unpin")),
        ["model", "rollback", 0, *state],
        ["model", "export", model, *state],
        ["model", "import", model, *state],
        ["backup", backup, *state],
        ["restore", backup, "--state", tmp_path / "restored"],
    ):
        assert not imported_by(*arguments) & {"numba", "torch", "sklearn", "pydantic"}, arguments


# This is the program, except that it prints a line when a source opens and when a kernel loads.
TRACED = """
import sys
from dnsguard import __main__, jit
from dnsguard.ingest.live.source import LiveSource

def traced(function, word):
    return lambda *values: print(word, file=sys.stderr, flush=True) or function(*values)

LiveSource.__init__ = traced(LiveSource.__init__, "OPEN")
jit._load = traced(jit._load, "LOAD")
__main__.main()
"""


@pytest.mark.skipif(INTERPRETED, reason="only compiled kernels are loaded")
@pytest.mark.parametrize("command", ["run", "forward", "check"])
def test_no_kernel_is_loaded_once_a_source_has_opened(command, following, tmp_path):
    allowance = {"suffix": "example.org", "bytes_per_day": 100, "reason": "A test."}
    following.configure(dnstap=str(tmp_path / "tap"), pseudonyms=True, allowances=[allowance])
    errors = tmp_path / "errors"
    with socket.create_server(("127.0.0.1", 0)) as silent, errors.open("w") as log:
        server = f"nats://127.0.0.1:{silent.getsockname()[1]}"
        options = {
            "run": [],
            "forward": ["--to", server, "--sensor", "a", "--spool", tmp_path / "spool"],
            "check": ["--seconds", "4"],
        }[command]
        arguments = command, *options, "--config", following.config
        following.process = subprocess.Popen(
            [sys.executable, "-c", TRACED, *arguments], stdout=log, stderr=log
        )
        wait_for(lambda: (tmp_path / "tap").exists(), 300)
        following.write(tunnel("example.com", 80))
        if command == "run":
            wait_for(lambda: "incident-opened" in errors.read_text())
        elif command == "forward":
            wait_for(lambda: "Forwarding" in errors.read_text())
            time.sleep(BATCH_SECONDS + 1)
            following.kill()
        else:
            following.process.wait()
            assert "80 used" in errors.read_text()
    before, _, after = errors.read_text().partition("OPEN")
    assert "LOAD" in before
    assert "LOAD" not in after
