"""Running dnsguard as a user would, and as a library."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.windows import BYTES, FEATURES, PEAKS
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.model.views import DEFAULT_VIEWS
from dnsguard.outputs.queries import query_lines
from dnsguard.pipeline import Pipeline
from tests.helpers.forked import can_fork, run_forked
from tests.helpers.lab import DNSGUARD

ROOT = Path(__file__).parents[2]
SECRET = b"a secret for tests"
VIEWS = {view.name: view for view in DEFAULT_VIEWS}
REAL_DATA = Path(os.environ.get("DNSGUARD_TEST_DATA", ROOT.parent / "shared" / "data"))


def real_files(*patterns):
    """As test parameters. The public captures are not in the repository, so may be absent."""
    paths = sorted(path for pattern in patterns for path in REAL_DATA.glob(pattern))
    absent = pytest.param(
        None, marks=pytest.mark.skip(reason="DNSGUARD_TEST_DATA has no such files")
    )
    return [pytest.param(path, id=path.name) for path in paths] or [absent]


def run(*arguments, status=0, stdin=None, **options):
    arguments = list(map(str, arguments))
    if stdin is None and not options and can_fork():
        done = run_forked(arguments, timeout=600)
    else:
        command = [*DNSGUARD, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=600, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    return done


def refusal(*arguments, **options):
    """The one line with which a command exits 2."""
    done = run(*arguments, status=2, **options)
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("Compiling"))
    assert done.stdout == ""
    return line


def json_lines(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").stdout.splitlines()]


def openings(*arguments):
    """The events with which a replay's incidents open."""
    events = json_lines("replay", *arguments)
    return [event for event in events if event["event"]["action"] == "incident-opened"]


def read(*paths, **options):
    """All the rows of some inputs, and their tally."""
    inputs = Inputs(paths, **options)
    return Batch.join(list(inputs)), inputs.stats


def questions(batch):
    """Each question as `dnsguard queries` prints it: (seconds, client, name, type)."""
    lines = (line.split("\t") for line in bytes(query_lines(batch)).decode().splitlines())
    return [(float(seconds), client, text, int(kind)) for seconds, client, text, kind in lines]


def names(batch):
    return [text for _, _, text, _ in questions(batch)]


def counts(stats):
    """The outcomes that occurred."""
    return {
        name: count for name, count in ({"used": stats.used} | stats.skipped()).items() if count
    }


def batch_of(packets):
    with tempfile.TemporaryDirectory() as folder:
        write_capture(Path(folder, "packets.pcap"), packets)
        return read(Path(folder, "packets.pcap"))[0]


def pipeline(model=None, config=None, secret=SECRET, on_closed=None):
    model = model or Model.load(STARTER_PATH)
    return Pipeline(config or Config(), model, secret, on_closed)


def windows_of(batches, **options):
    """Each 20-second window, as (start, key, features by name, client charged most)."""
    found = []

    def keep(closed):
        features = [
            dict(zip(FEATURES, row, strict=True)) for row in closed.rows["features"].tolist()
        ]
        found.extend(
            zip(closed.seconds().tolist(), closed.keys(), features, closed.clients(), strict=True)
        )

    list(pipeline(on_closed=keep, **options).run(batches))
    return found


def total(packets, key, feature="bytes", **options):
    batch = packets if hasattr(packets, "rows") else batch_of(packets)
    values = [
        features[feature]
        for _, found, features, _ in windows_of([batch], **options)
        if found == key
    ]
    return max(values) if feature in FEATURES[PEAKS] else sum(values)


def in_random_case(text, source):
    return "".join(source.choice([letter, letter.upper()]) for letter in text)


def baseline_of(model, key, view):
    """Return a key's baseline of bytes in the view of this name, or 0 if it has none."""
    rule = [rule.view.name for rule in model.rules].index(view)
    return model.baselines_at(rule, model.rows_of([key]))[0, BYTES]
