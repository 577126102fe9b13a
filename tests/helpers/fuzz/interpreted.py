"""Fuzzing the parsers as plain Python.

Run it as `NUMBA_DISABLE_JIT=1 python -m tests.helpers.fuzz.interpreted COUNT`.
Here a kernel's arrays refuse an index below 0, which compiled code counts from the end, and a
slice that leaves its array, which compiled code cuts to fit.
"""

import functools
import random
import sys

import numpy as np

from dnsguard import jit


class Strict(np.ndarray):
    def _check(self, index):
        if isinstance(index, slice):
            if not all(0 <= end <= len(self) for end in (index.start or 0, index.stop or 0)):
                raise IndexError(f"{index} of {len(self)}")
        elif isinstance(index, int | np.integer) and index < 0:
            raise IndexError(index)

    def __getitem__(self, index):
        self._check(index)
        return super().__getitem__(index)

    def __setitem__(self, index, value):
        self._check(index)
        super().__setitem__(index, value)


def _strict(value):
    if isinstance(value, tuple):
        return type(value)(*map(_strict, value))
    return value.view(Strict) if isinstance(value, np.ndarray) else value


def make_kernels_strict():
    """Before any parser is imported."""
    assert jit.INTERPRETED, "set NUMBA_DISABLE_JIT=1"
    assert "dnsguard.core.batch" not in sys.modules

    def kernel(function):
        return functools.wraps(function)(lambda *values: function(*map(_strict, values)))

    jit.kernel = kernel
    np.seterr(over="ignore")  # Machine words wrap round in silence too.


def parse(name, form, record):
    """Return how many rows it gave."""
    from dnsguard.ingest.stats import ParseStats
    from tests.helpers.fuzz.mutation import check_names, parsed

    content = form.head + b"".join(map(form.frame, record.split(b"|!"))) if form.frame else record
    found = list(parsed(name, content, ParseStats()))
    for batch in found:
        check_names(batch)
    return sum(map(len, found))


def main(count):
    make_kernels_strict()
    from tests.helpers.fuzz.mutation import mutated
    from tests.helpers.fuzz.seeds import formats

    random.seed(1)
    for name, form in formats().items():
        records = [mutated(form.seeds) for _ in range(count // (10 if "link" in name else 1))]
        rows = sum(parse(name, form, x) for x in ([b"|!".join(records)] if form.frame else records))
        print(name, rows, sep="\t")


if __name__ == "__main__":
    main(int(sys.argv[1]))
