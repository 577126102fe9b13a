"""The `dnsguard check` command, which tests the install, the state, capture and the outputs."""

import importlib.util
import json
import os
import shlex
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dnsguard.cli import options
from dnsguard.cli.source_options import live_sources, take_sources, with_options
from dnsguard.core.paths import default_state_folder
from dnsguard.errors import InputError

if TYPE_CHECKING:
    from dnsguard.config import Config
    from dnsguard.triage.zone_suggestions import ZoneSuggestions

_Finding = tuple[str, str, str]  # The level, the subject and the message.
_SHOWN_ZONES = 10


@click.command()
@click.argument("names", metavar="[INPUT]...", nargs=-1)
@live_sources
@click.option(
    "--seconds", type=click.FloatRange(0), default=10, show_default=True, help="For how long."
)
@options.state
@options.as_json
@options.config
def check(
    names: list[str],
    seconds: float,
    state: Path | None,
    as_json: bool,
    config_file: Path | None,
    **given: Any,
) -> None:
    """Tell whether the install works, and send a test event through every output.

    It listens where the daemon would, or reads INPUT. The exit status is 1 if anything fails.
    """
    from dnsguard.config import load_config
    from dnsguard.render.status import allowance_text
    from dnsguard.triage.zone_suggestions import ZoneSuggestions

    config, has_failed = with_options(load_config(config_file), take_sources(given, names)), False
    folder = state or config.state_folder or default_state_folder()
    found = [("ok", "Settings", f"{config_file} is valid." if config_file else "The defaults.")]
    found += [("ok", "Allowance", allowance_text(allowance)) for allowance in config.allowances]
    zones = ZoneSuggestions(config)
    parts = (
        found,
        _check_popularity(config),
        _check_training(),
        _check_state(folder, config, zones),
        _check_capture(names, config, seconds, folder, zones),
        _suggest_zones(zones),
        _check_outputs(config, folder),
    )
    for level, subject, text in (finding for part in parts for finding in part):
        has_failed = has_failed or level == "FAIL"
        head = f"{level:5}{subject:11}"
        # A name is never broken, so that it can be copied.
        wrapper = textwrap.TextWrapper(
            79, head, " " * len(head), break_long_words=False, break_on_hyphens=False
        )
        line = wrapper.fill(text)
        print(
            json.dumps({"level": level.lower(), "check": subject.lower(), "message": text})
            if as_json
            else line,
            flush=True,
        )
    sys.exit(has_failed)


def _check_training() -> Iterator[_Finding]:
    packages = {"torch": "torch", "sklearn": "scikit-learn"}
    missing = [name for module, name in packages.items() if not importlib.util.find_spec(module)]
    for name in missing:
        yield "FAIL", "Training", f"{name} is missing, so retrains can fail. See docs/install.md."
    if not missing:
        yield "ok", "Training", "torch and scikit-learn are installed."


def _check_popularity(config: "Config") -> Iterator[_Finding]:
    """Check that the ranking in `popular_domains` can be loaded, or note that there is none."""
    from dnsguard.config.settings import PACKAGED_RANKING
    from dnsguard.features.popularity import load_popularity
    from dnsguard.render.status import NO_RANKING_NOTE

    if (source := config.popular_domains) is None:
        yield "note", "Popularity", NO_RANKING_NOTE
        return
    try:
        load_popularity(source)
    except InputError as error:
        yield "FAIL", "Popularity", str(error)
    else:
        name = "The packaged Tranco list" if source == PACKAGED_RANKING else source
        yield "ok", "Popularity", f"{name} ranks the domains."


def _suggest_zones(zones: "ZoneSuggestions") -> Iterator[_Finding]:
    """Yield a note for each of the first few zones that may belong in `local_zones`."""
    from dnsguard.core.names import name_text

    found = zones.found()
    for zone, sign in list(found.items())[:_SHOWN_ZONES]:
        yield (
            "note",
            "Zone",
            f"{name_text(zone)} may belong in `local_zones`: {sign}. An attacker can fake that, "
            "so first confirm that your resolver answers the zone itself.",
        )
    if (more := len(found) - _SHOWN_ZONES) > 0:
        yield "note", "Zone", f"{more:,} more are not shown."


def _check_state(folder: Path, config: "Config", zones: "ZoneSuggestions") -> Iterator[_Finding]:
    """Check the state directory's permissions, free disk space and integrity."""
    from dnsguard.core.formatting import bytes_text
    from dnsguard.render.status import status_line
    from dnsguard.store.files import first_inaccessible_path
    from dnsguard.store.store import Store

    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        yield "FAIL", "State", f"This user cannot write to {nearest}."
        return
    if (free := shutil.disk_usage(nearest).free) < config.state_mib * 2**20:
        yield "note", "Disk", f"{bytes_text(free)} is free, which is less than state_mib."
    if part := first_inaccessible_path(folder):
        quoted = shlex.quote(f"{folder}/")
        fix = f"chown -R --reference={quoted} {quoted} && chmod -R u+rwX {quoted}"
        yield "FAIL", "State", f"The owner of {folder} cannot use {part}. Run: {fix}"
        return
    if not (folder / "state.db").exists():
        yield "ok", "State", f"{folder} will be made at the first start."
        return
    try:
        with Store(folder, checks_integrity=True) as store:
            store.checkpoint(), store.has_pseudonyms(config)
            running = " The daemon is running." * store.has_writer()
            status = status_line(store.model(), config)
            zones.add_history(store)
            yield "ok", "State", f"{folder} is whole. {status}{running}"
    except InputError as error:
        yield "FAIL", "State", str(error)
    if exposed := [p for p in folder.rglob("*") if p.is_file() and p.stat().st_mode & 0o077]:
        fix = f"chmod -R go= {shlex.quote(str(folder))}"
        yield "FAIL", "Secrecy", f"Others can read {exposed[0]}. Run: {fix}"


def _check_capture(
    names: list[str], config: "Config", seconds: float, folder: Path, zones: "ZoneSuggestions"
) -> Iterator[_Finding]:
    """Check the traffic in the input files, or else the fleet's server or the live sources."""
    from dnsguard.ingest.files.inputs import Inputs
    from dnsguard.ingest.live.feed import Feed
    from dnsguard.ingest.live.opening import check_sources, open_sources
    from dnsguard.store.lock import is_held
    from dnsguard.triage.sensor_check import SensorCheck

    sensor_check = SensorCheck(config, zones)
    try:
        if names:
            sensor_check.add(source := Inputs.from_config(names, config))
            yield from sensor_check.findings(source.stats)
            return
        if config.fleet.server:
            yield "ok", "Fleet", _probe_fleet(config)
            return
        if is_held(folder) and config.has_exclusive_source():
            yield "note", "Capture", "The running daemon holds the listener. See its metrics."
            return
        check_sources(config)
        feed = Feed(open_sources(config, {}))
        yield "ok", "Capture", f"Listening to {feed.source_names()} for {seconds:g} s."
        threading.Timer(seconds, feed.stop).start()
        sensor_check.add(feed)
        yield from sensor_check.findings(feed.stats)
    except (InputError, OSError) as error:
        yield "FAIL", "Capture", str(error)


def _probe_fleet(config: "Config") -> str:
    """Confirm that the NATS server has the fleet's stream, and return a sentence that says so."""
    from dnsguard.cli.source_options import with_fleet

    with_fleet(config, {})  # Raises InputError if the `fleet` extra is missing.
    from dnsguard.fleet.connection import probe

    probe(config.fleet)
    return f"{config.fleet.redacted_servers()} has the stream."


def _check_outputs(config: "Config", folder: Path) -> Iterator[_Finding]:
    """Send a test event to each output, and report whether the output accepted it."""
    from dnsguard.outputs.destinations import destinations
    from dnsguard.outputs.ecs import event_line, test_event

    line = event_line(test_event(time.time_ns()))
    for destination in (found := destinations(config.outputs)):
        try:
            with _chown_new_event_file(config.outputs.file, folder):
                destination.send(line)
            yield "ok", "Output", f"{destination.kind} took a test event."
        except OSError as error:
            yield "FAIL", "Output", f"{destination.kind} did not take a test event: {error}."
    if not found:
        yield "note", "Output", "There is none, so only `dnsguard incidents` shows what is found."


@contextmanager
def _chown_new_event_file(file: str | None, folder: Path) -> Iterator[None]:
    """When run as root, give an event file created in this block to the state directory's owner.

    The daemon runs as that owner, and must be able to append to the file.
    """
    if not file or os.geteuid() != 0 or not folder.is_dir():
        yield
        return
    path, owner = Path(file).expanduser(), folder.stat()
    before = path.lstat().st_ino if os.path.lexists(path) else None
    yield
    if os.path.lexists(path) and path.lstat().st_ino != before:
        os.lchown(path, owner.st_uid, owner.st_gid)
