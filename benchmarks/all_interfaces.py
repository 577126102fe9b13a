"""`python -m benchmarks.all_interfaces LOGS`: every feature, through every interface.

It times whole processes, on small and large inputs, and then runs the benchmarks of each format,
of live capture and of the fleet. Those last two need root.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from isal import igzip

import dnsguard
from benchmarks.campus import DNSGUARD, Targets, as_pcap, hourly_logs
from benchmarks.replay import timed
from benchmarks.shapes import SHAPES, write_shape
from dnsguard.config import Config, Outputs
from dnsguard.core.keys import domain_key
from dnsguard.core.times import DAY_SECONDS
from dnsguard.detect.stored_incidents import save_incident
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.stream import zstd
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.outputs.destinations import destinations
from dnsguard.outputs.ecs import event_line, incident_event
from dnsguard.pipeline import Pipeline
from dnsguard.store.store import Store
from tests.helpers.following import free_port
from tests.helpers.receivers import RSYSLOGD, rsyslog, webhook
from tests.helpers.traffic import MIDNIGHT, name

SMALL = Path(__file__).parents[1] / "pcaps" / "iodine.pcap"
ROUNDS, SHAPE_BYTES, EVENTS, A_YEARS_INCIDENTS = 3, 431_000_000, 3000, 5 * 365
OTHERS = ("replay", "formats", "live", "fleet")


def seconds_of(*arguments, rounds=ROUNDS):
    return min(timed([DNSGUARD, *map(str, arguments)])[0] for _ in range(rounds))


def show(title, figure):
    print(f"        {title:44}{figure}", flush=True)


def check_start(folder, targets):
    cold = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    start = time.perf_counter()
    subprocess.run([DNSGUARD, "replay", SMALL], env=cold, capture_output=True, check=True)
    first = time.perf_counter() - start
    targets.check(f"the first run takes {first:.0f} s", 60, first < 60)
    show("--help", f"{seconds_of('--help'):.2f} s")
    numba = min(timed([sys.executable, "-c", "import numba"])[0] for _ in range(ROUNDS))
    ratio = (small := seconds_of("replay", SMALL)) / numba
    targets.check(
        f"a small replay takes {small:.2f} s, {ratio:.1f} times numba's import", 3, ratio <= 3
    )


def check_shapes(folder, day, targets):
    """The twin is timed beside each shape, since the machine's speed drifts."""
    for title, template in SHAPES.items():
        path = write_shape(folder / "shape.pcap", SHAPE_BYTES, **template)
        seconds, usual = (seconds_of("replay", each, "--json") for each in (path, day))
        ratio = seconds / path.stat().st_size / (usual / day.stat().st_size)
        targets.check(f"{title}: {seconds:.1f} s, {ratio:.1f} times the twin a byte", 3, ratio <= 3)


def time_containers(folder, day):
    path = folder / "contained"
    for title, pack in (("gzip", igzip.compress), ("zstd", zstd.compress)):
        path.write_bytes(pack(day.read_bytes()))
        show(f"replay of a pcap in {title}", f"{seconds_of('replay', path):.2f} s large")
    if shutil.which("editcap"):
        subprocess.run(["editcap", "-F", "pcapng", day, path], check=True)
        show("replay of a pcapng", f"{seconds_of('replay', path):.2f} s large")
    pipe = ["sh", "-c", 'cat "$0" | "$1" replay -', day, DNSGUARD]
    show("replay from a pipe", f"{min(timed(pipe)[0] for _ in range(ROUNDS)):.2f} s large")


def time_studies(folder, day):
    plot = "--plot", folder / "plot.png"
    show("evaluate", f"{seconds_of('evaluate', day, *plot, rounds=1):.0f} s large")
    show("paper regret, n = 3", f"{seconds_of('paper', 'regret', '--dims', 3, rounds=1):.0f} s")


def through_the_library(path):
    pipeline = Pipeline(Config(), Model.load(STARTER_PATH), b"benchmark")
    return [*pipeline.run(Inputs([path])), *pipeline.close_incidents()]


def time_files(folder, day):
    for command in (
        ["replay"],
        ["replay", "--report", folder / "page.html"],
        ["queries"],
        ["windows"],
        ["check"],
    ):
        small, large = (
            seconds_of(command[0], path, *command[1:], rounds=2) for path in (SMALL, day)
        )
        show(" ".join(command[:2]), f"{small:.2f} s small, {large:.2f} s large")
    start = time.perf_counter()
    through_the_library(day)
    show("the library", f"{time.perf_counter() - start:.2f} s large")


def age(state, alert):
    """Give it a year's incidents, and the sixteen days of history that retention keeps."""
    with Store(state, access="write") as store, store.transaction():
        for number in range(A_YEARS_INCIDENTS):
            opened = MIDNIGHT - number * DAY_SECONDS // 5
            key = domain_key(name(f"old{number}.com"))
            old = replace(alert.incident, id=f"{number:016x}", key=key, opened=opened * 10**9)
            save_incident(store, old, opened + DAY_SECONDS)
        for chunk in list(store.history.chunks(0, 2**33)):
            for days in range(1, 16):
                windows = chunk.windows.copy()
                windows["seconds"] -= days * DAY_SECONDS
                store.history.add(replace(chunk, windows=windows))


def check_state(folder, logs, day, alert, targets):
    state = "--state", folder / "state"
    training = seconds_of("train", *hourly_logs(logs)[:18], *state, rounds=1)
    ratio = training / seconds_of("replay", day)
    targets.check(f"train on 18 hours takes {training:.1f} s, {ratio:.0f} replays", 20, ratio <= 20)
    age(state[1], alert)
    incident = f"{7:016x}"
    for command in (["incidents", "list"], ["explain", "di.com"], ["explain", "10.0.0.4"]):
        seconds = seconds_of(*command, *state)
        targets.check(
            f"{' '.join(command)}, on a year's state: {seconds:.2f} s", "under 1", seconds < 1
        )
    for command in (
        *(["model", "show"], ["model", "list"], ["model", "export", folder / "model"]),
        *(["model", "import", folder / "model"], ["model", "rollback"], ["model", "unpin"]),
        *(["incidents", "show", incident], ["incidents", "close", incident, "--as", "benign"]),
        *(["incidents", "rpz"], ["model", "exclude", "di.com"], ["forget", "10.0.0.7"]),
        ["backup", folder / "backup"],
    ):
        title = " ".join(word for word in command[:2] if isinstance(word, str))
        show(title, f"{seconds_of(*command, *state, rounds=1):.2f} s")
    show(
        "restore",
        f"{seconds_of('restore', folder / 'backup', '--state', folder / 'new', rounds=1):.2f} s",
    )


def time_outputs(folder, alert):
    line, syslog_port, hook_port = event_line(incident_event(alert)), free_port(), free_port()
    outputs = Outputs(
        stdout=False,
        file=str(folder / "events"),
        syslog=f"tcp://127.0.0.1:{syslog_port}",
        webhook=f"http://127.0.0.1:{hook_port}",
    )
    with rsyslog(folder, syslog_port), webhook(hook_port):
        for destination in destinations(outputs):
            start = time.perf_counter()
            for _ in range(EVENTS):
                destination.send(line)
            show(
                f"the {destination.kind} output",
                f"{EVENTS / (time.perf_counter() - start):,.0f} events a second",
            )


def main(logs, *others):
    targets = Targets()
    compileall.compile_dir(Path(dnsguard.__file__).parent, quiet=1)  # As an install does.
    with tempfile.TemporaryDirectory() as temporary:
        folder, alert = Path(temporary), through_the_library(SMALL)[-1]
        day = as_pcap([logs], folder / "day.pcap")
        check_start(folder, targets)
        check_shapes(folder, day, targets)
        time_containers(folder, day)
        time_files(folder, day)
        time_studies(folder, day)
        check_state(folder, logs, day, alert, targets)
        if RSYSLOGD:
            time_outputs(folder, alert)
    for other in others or OTHERS:
        print(f"benchmarks.{other}:", flush=True)
        targets.missed += subprocess.run(
            [sys.executable, "-m", f"benchmarks.{other}", logs]
        ).returncode
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
