"""The commands that analyse files: `demo`, `replay`, `queries` and `windows`."""

import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from dnsguard.cli import options
from dnsguard.errors import InputError

if TYPE_CHECKING:
    from dnsguard.cli.reading import Replay

log = logging.getLogger(__name__)

DEMO_CAPTURE = Path(__file__).parents[1] / "data" / "demo.pcap.xz"


def _binary_output() -> BinaryIO:
    """Return standard output as a buffered binary file, even under PYTHONUNBUFFERED.

    An unbuffered write may write only part of its data.
    """
    return open(sys.stdout.fileno(), "wb", closefd=False)


@click.command()
@options.as_json
@options.config
@click.pass_context
def demo(context: click.Context, as_json: bool, config_file: Path | None) -> None:
    """Replay a bundled capture, and show the incident in it."""
    context.invoke(
        replay, names=[str(DEMO_CAPTURE)], seed=1, as_json=as_json, config_file=config_file
    )
    log.info("That was a real iodine tunnel among ordinary look-ups.")
    log.info("Try your own traffic next: dnsguard replay CAPTURE --report report.html")


@click.command()
@options.inputs
@options.state
@options.seed
@options.as_json
@click.option("--report", type=Path, metavar="FILE.html", help="Write a page with the evidence.")
@options.config
def replay(
    names: list[str],
    state: Path | None,
    seed: int | None,
    as_json: bool,
    report: Path | None,
    config_file: Path | None,
) -> None:
    """Detect in files, with a state's model or the starter.

    An INPUT is a capture, a log or dnstap: a file, a folder, a pipe or -. The state never changes.
    """
    from dnsguard.cli.reading import Replay, log_run_summary
    from dnsguard.config import load_config
    from dnsguard.ingest.files.inputs import Inputs
    from dnsguard.outputs.ecs import event_line, incident_event
    from dnsguard.render.incidents import print_findings
    from dnsguard.render.status import status_line

    if report and (report.suffix.lower() not in (".html", ".htm") or not report.parent.is_dir()):
        raise InputError(f"Cannot write {report}. Give --report a .html in a folder that exists.")
    config = load_config(config_file)
    folder = state or config.state_folder
    run = Replay(Inputs.from_config(names, config), config, folder, seed, prints_data=as_json)
    closings, count = [], 0
    for alert in run.alerts():
        event = incident_event(alert)
        if alert.action == "closed":
            closings.append(event)
        # With a draw for each window, as in the paper, closing an incident emits no event.
        if alert.action != "closed" or run.pipeline.model.draw == "day":
            count += 1
            if as_json:
                sys.stdout.write(event_line(event))
    closings.sort(key=lambda event: event["dnsguard"]["incident"]["opened"])
    if not as_json:
        print_findings(closings, run.pipeline.model.draw)
    sys.stdout.flush()
    log.info("%s", status_line(run.pipeline.model, config))
    log.info("%s", run.seed_note)
    windows = run.pipeline.stats().domain_windows
    log.info("%s", f"Windows: {windows:,}. Events: {count:,}. Incidents: {len(closings):,}.")
    if report:
        _write_report(report, closings, run, folder)
    log_run_summary(run.inputs, run.pipeline)


def _write_report(path: Path, events: list[Any], run: "Replay", state: Path | None) -> None:
    """Write a finished replay's HTML report: its incidents, its model and its inputs."""
    from dnsguard.cli.reading import loss_notes
    from dnsguard.render.html import report_page
    from dnsguard.render.model_facts import summary
    from dnsguard.store.store import Store

    health = run.pipeline.health(run.inputs.stats.lost)
    with Store(state) if state else nullcontext() as store:
        facts = summary(store, run.pipeline.config, health)
    inputs, draw = run.inputs, run.pipeline.model.draw
    notes = [f"{inputs.stats}.", *inputs.notes, *loss_notes(inputs), run.seed_note]
    path.write_text(report_page(events, draw, facts, notes, inputs.files, inputs.unread), "utf-8")
    log.info("The report is in %s.", path)


@click.command()
@options.inputs
@click.option("--keep-copies", is_flag=True, help="Print mirrored and forwarded copies too.")
@options.config
def queries(names: list[str], keep_copies: bool, config_file: Path | None) -> None:
    """Print each question as TSV: epoch seconds, client, name and type."""
    from dnsguard.cli.reading import log_stats, with_progress
    from dnsguard.config import load_config
    from dnsguard.core.read_ahead import read_ahead
    from dnsguard.ingest.files.inputs import Inputs
    from dnsguard.outputs.queries import query_lines

    inputs = Inputs.from_config(
        names, load_config(config_file), keeps_duplicates=keep_copies, keeps_times=True
    )
    with _binary_output() as out:
        out.writelines(map(query_lines, read_ahead(with_progress(inputs, prints_data=True))))
    log_stats(inputs)


@click.command()
@options.inputs
@click.option("--view", "view_name", metavar="NAME", help="By default, the first view.")
@options.state
@options.seed
@options.as_json
@options.config
def windows(
    names: list[str],
    view_name: str | None,
    state: Path | None,
    seed: int | None,
    as_json: bool,
    config_file: Path | None,
) -> None:
    """Print each window of a view as TSV: its features, and how the model judges it."""
    from dnsguard.cli.reading import Replay, log_run_summary
    from dnsguard.config import load_config
    from dnsguard.ingest.files.inputs import Inputs
    from dnsguard.outputs.windows import WindowPrinter

    config = load_config(config_file)
    views = {view.name: view for view in config.views}
    if (view := views.get(view_name or config.views[0].name)) is None:
        raise InputError(f"There is no view {view_name!r}. Give one of: {', '.join(views)}.")
    folder = state or config.state_folder
    run = Replay(Inputs.from_config(names, config), config, folder, seed, prints_data=True)
    with _binary_output() as out:
        printer = WindowPrinter(run.pipeline, view, out, as_json)
        run.pipeline.on_closed = printer.add
        for _ in run.alerts():
            pass
        printer.flush()
    log.info("%s", run.seed_note)
    log_run_summary(run.inputs, run.pipeline)
