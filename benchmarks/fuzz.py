"""`python -m benchmarks.fuzz [SEED]`: 10 M mutated records through the compiled pipeline.

`NUMBA_DISABLE_JIT=1 python -m benchmarks.fuzz guided FOLDER [-max_total_time=600]` runs the parsers
as plain Python instead, guided by coverage. It needs `pip install atheris`, and keeps its corpus
and any input that fails in FOLDER. An input's first byte picks the parser.
"""

import sys
import time
from pathlib import Path

RECORDS = 500_000  # For each format but these:
COUNTS = {"ethernet": 3_500_000, "link": 50_000, "fleet": 50_000, "files": 20_000}


def by_mutation(seed):
    from benchmarks.campus import Targets
    from tests.helpers.fuzz.mutation import fuzz
    from tests.helpers.fuzz.seeds import formats

    total, targets = 0, Targets()
    for name, form in formats().items():
        count = COUNTS.get(name.split()[0], RECORDS)
        started, stats = time.process_time(), fuzz(name, form, count, seed)
        seconds, total = time.process_time() - started, total + count
        print(f"{name:11}{count:10,} inputs in {seconds:3.0f} s: {stats}", flush=True)
    targets.check(f"{total:,} inputs, and no fault", "10,000,000", total >= 10**7)
    targets.exit()


def guided(folder, *options):
    import atheris

    from tests.helpers.fuzz.interpreted import make_kernels_strict, parse

    make_kernels_strict()
    with atheris.instrument_imports(include=["dnsguard.ingest", "dnsguard.fleet"]):
        from tests.helpers.fuzz.seeds import formats

        forms = sorted(formats().items())
        for name, form in forms:  # Readers are imported as they are needed.
            parse(name, form, form.seeds[0])
    Path(folder).mkdir(exist_ok=True)
    for number, (_, form) in enumerate(forms):
        for index, seed in enumerate(form.seeds):
            Path(folder, f"seed-{number}-{index}").write_bytes(bytes([number]) + seed)
    arguments = [sys.argv[0], folder, f"-artifact_prefix={folder}/", "-timeout=20", *options]
    atheris.Setup(arguments, lambda data: data and parse(*forms[data[0] % len(forms)], data[1:]))
    atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1:2] == ["guided"]:
        guided(*sys.argv[2:])
    else:
        by_mutation(sys.argv[1] if sys.argv[1:] else "1")
