"""The quick form of `benchmarks/fuzz.py`."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers.fuzz.interpreted import Strict
from tests.helpers.fuzz.mutation import fuzz
from tests.helpers.fuzz.seeds import formats
from tests.helpers.support import ROOT


def test_no_mutated_input_breaks_a_parser_or_the_pipeline():
    for name, form in formats().items():
        count = 4000 if form.frame else 300
        stats = fuzz(name, form, count, seed=0)
        assert stats.used > count // 100, name
        assert not form.frame or stats.used < stats.read > 0.8 * count, name


def test_no_parser_reads_at_a_negative_index_or_slices_past_an_end():
    done = subprocess.run(
        [sys.executable, "-m", "tests.helpers.fuzz.interpreted", "60"],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = dict(line.split("\t") for line in done.stdout.splitlines())
    assert all(int(count) for name, count in rows.items() if "link" not in name), rows


@pytest.mark.parametrize("index", [-1, np.int64(-1), slice(-2, None), slice(0, 5)])
def test_a_strict_array_refuses_what_numpy_lets_by(index):
    with pytest.raises(IndexError):
        np.zeros(4).view(Strict)[index]
