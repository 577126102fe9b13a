import os

import numpy as np
import pytest

from dnsguard.kernels import INTERPRETED
from dnsguard.records import QUERY, Batch, _pack_text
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


def test_the_parser_gives_the_same_with_compilation_off():
    capture = ROOT / "pcaps" / "iodine.pcap"
    interpreted = run("queries", capture, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert interpreted.stdout == run("queries", capture).stdout != ""


def test_a_warm_replay_imports_nothing_heavy():
    run("demo")
    imports = run("demo", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "numpy" in modules
    assert not modules & {"numba", "torch", "sklearn", "pydantic"}
