"""Reads a command's input files: the progress bar, the replay pipeline and the final statistics."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.formatting import bytes_text
from dnsguard.core.health import Health
from dnsguard.detect.incident import Alert
from dnsguard.detect.seeding import secret_from_input, seed_from_secret
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.pipeline import Pipeline
from dnsguard.render.status import case_randomisation_note
from dnsguard.store.store import Store

log = logging.getLogger(__name__)


def with_progress(inputs: Inputs, *, prints_data: bool = False) -> Iterator[Batch]:
    """Yield the input's batches, with a progress bar if standard error is a terminal.

    There is no bar if the command prints data to a terminal, because the bar would garble the data.
    """
    if not sys.stderr.isatty() or (prints_data and sys.stdout.isatty()):
        yield from inputs
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = *Progress.get_default_columns(), TextColumn("{task.fields[used]:,} queries")
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Reading", total=inputs.total_bytes, used=0)
        for batch in inputs:
            bar.update(task, completed=inputs.bytes_read, used=inputs.stats.used)
            yield batch


class Replay:
    """Runs input files through a pipeline, starting from a state or from the starter model.

    The state is only read, never changed.
    """

    def __init__(
        self,
        inputs: Inputs,
        config: Config,
        state: Path | None,
        seed: int | None,
        *,
        prints_data: bool,
    ) -> None:
        self.inputs, self._checkpoint = inputs, None
        self._batches = with_progress(inputs, prints_data=prints_data)
        if state:
            with Store(state) as store:
                config = replace(config, pseudonyms=store.has_pseudonyms(config))
                model, secret = store.model(), store.secret
                self._checkpoint = store.checkpoint_for_replay()
        else:
            model = Model.load(STARTER_PATH)
            secret, self._batches = secret_from_input(self._batches)
            seed = seed_from_secret(secret) if seed is None else seed
        self._seed = seed
        self.pipeline = Pipeline(config, model, secret, seed=seed, keeps_all_totals=False)

    def alerts(self) -> Iterator[Alert]:
        """Process all the input and yield its alerts, then close the incidents still open."""
        yield from self.pipeline.run(self._batches, self._checkpoint)
        yield from self.pipeline.close_incidents()

    @property
    def seed_note(self) -> str:
        """A sentence that says where the random draws come from, so that a run can be repeated."""
        if self._seed is None:
            return "The draws come from the state's secret."
        return f"The draws come from seed {self._seed}."


def loss_notes(inputs: Inputs) -> list[str]:
    """Return a warning that the leak bound is degraded if any input was lost, or an empty list."""
    lost = inputs.stats.lost
    return [f"{lost:,} lines or pieces were lost, so the bound is degraded."] if lost else []


def log_stats(inputs: Inputs) -> None:
    """Log the input's notes, losses and parsing statistics."""
    for note in inputs.notes:
        log.info("%s", note)
    for note in loss_notes(inputs):
        log.warning("%s", note)
    log.info("%s.", inputs.stats)


def log_run_summary(inputs: Inputs, pipeline: Pipeline) -> Health:
    """Log the input's statistics and the pipeline's warnings, and return the pipeline's health."""
    health = pipeline.health(inputs.stats.lost)
    log_stats(inputs)
    if late := pipeline.stats().late_queries:
        log.info("%s queries were out of order, and counted in a later window.", f"{late:,}")
    if health.case_randomisers:
        log.info("%s", case_randomisation_note(health.case_randomisers))
    if health.largest_evicted_bytes and bounds_of(pipeline.model).is_degraded(health):
        evicted = bytes_text(health.largest_evicted_bytes)
        log.warning("The bound is degraded: the key table evicted totals of up to %s.", evicted)
    return health
