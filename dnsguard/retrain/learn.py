"""The best model that a history supports."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.detect.detector import Detector
from dnsguard.model import STARTER_PATH, Model, Rule, View
from dnsguard.pipeline import Pipeline
from dnsguard.records import DAY_SECONDS, HOUR_SECONDS, Batch, KeyKind
from dnsguard.retrain.baselines import HeldOut, largest_windows
from dnsguard.retrain.calibration import Benign, calibrate
from dnsguard.retrain.history import SHORT_BLOCK, Block, Reader, Timeline, learning_state
from dnsguard.store import Recorder, Store

CLIENT_SHARE = 0.1  # Of the incident budget.
# A quiet site could afford less, but an incident over a few names would tell an analyst nothing.
LEAST_VALUES: dict[KeyKind, float] = {"domain": 100.0, "client": 1000.0}
_DAYS_FOR_DAY_BLOCKS = 2.85


def record_history(
    batches: Iterable[Batch], store: Store, config: Config
) -> tuple[Pipeline, list[bytes]]:
    """Store what the daemon would have. Return the pipeline, and the keys that opened incidents."""
    recorder, detector = Recorder(store.add_history), Detector(store.secret, {})
    pipeline = Pipeline(config, Model.load(STARTER_PATH), store.secret, detector, recorder.add)
    checkpoint = store.checkpoint()
    incidents = [alert.key for alert in pipeline.run(batches, checkpoint) if alert.opens]
    recorder.flush()
    if not checkpoint or checkpoint["clock"]["now"][0] <= pipeline.tables.now:
        store.save_checkpoint(pipeline.tables.arrays())
    return pipeline, incidents


def learn(history: Store, config: Config) -> Model:
    timeline = Timeline(history.spans(), config)
    views = [view for view in config.views if timeline.supports(view)]
    learning = learning_state(timeline)
    if not views:
        return replace(Model.load(STARTER_PATH), learning=learning)

    has_days = timeline.hours >= 24 * _DAYS_FOR_DAY_BLOCKS or any(
        SHORT_BLOCK % v.seconds for v in views
    )
    length = DAY_SECONDS if has_days else SHORT_BLOCK
    reader = Reader(history, timeline, views)
    blocks = [
        reader.block(start, start + length)
        for start in timeline.block_starts(length)
        if start < timeline.learning_end or start >= timeline.recent_start
    ]
    keys = reader.keys
    taught = (
        _teaching_blocks(blocks, reader, timeline.learning_end) if config.baseline_multiple else []
    )

    rules: dict[str, Rule] = {}
    spent = 0.0
    kinds: list[KeyKind] = [k for k in ("client", "domain") if any(v.key == k for v in views)]
    for kind in kinds:
        own = [view for view in views if view.key == kind]
        benign = _hold_out(blocks, taught, own, timeline, len(keys), has_days)
        budget = config.incidents_per_day
        if budget is not None:
            budget = budget - spent if kind == kinds[-1] else CLIENT_SHARE * budget
        ratio = config.cover_ratio if kind == "domain" and config.baseline_multiple else 1.0
        solved, expected = calibrate(benign, config, budget, LEAST_VALUES[kind], ratio)
        rules |= {rule.view.name: rule for rule in solved}
        spent += expected

    baselines = np.stack([largest_windows(taught, view, len(keys)) for view in views], axis=1)
    familiar = np.flatnonzero(baselines.any(axis=(1, 2)))
    return Model(
        tuple(rules[view.name] for view in views),
        config.draw,
        config.baseline_multiple or 0.0,
        [keys[row] for row in familiar],
        baselines[familiar],
        replace(learning, expected_incidents_per_day=spent),
    )


def _teaching_blocks(blocks: list[Block], reader: Reader, end: int) -> list[Block]:
    """What baselines rest on: the learning period, and no later traffic that could groom them."""
    return [
        block if block.end <= end else reader.block(block.start, end)
        for block in blocks
        if block.start < end
    ]


def _hold_out(
    blocks: list[Block],
    taught: list[Block],
    views: Sequence[View],
    timeline: Timeline,
    key_count: int,
    has_days: bool,
) -> Benign:
    """Each block, against baselines from the days before it; with few days, from all the others."""
    held = [block for block in blocks if block.start >= timeline.recent_start]
    if taught and has_days:  # A day with under a day behind it would meet too few baselines.
        held = [block for block in held if timeline.seconds(0, block.start) >= 20 * HOUR_SECONDS]
    multiple = timeline.config.baseline_multiple or 0.0
    peaks, windows = [], []
    for view in views:
        pairs = []
        for block in held:
            others = [
                b for b in taught if (b.start < block.start if has_days else b.start != block.start)
            ]
            baselines = largest_windows(others, view, key_count)
            both = block.peaks[view.name], block.samples[view.name]
            pairs.append([HeldOut.of(rows, baselines, multiple) for rows in both])
        peaks.append(HeldOut.join([pair[0] for pair in pairs]))
        windows.append(HeldOut.join([pair[1] for pair in pairs]))
    usable_from = timeline.usable_from(views[0].key)
    seconds = sum(timeline.seconds(max(block.start, usable_from), block.end) for block in held)
    return Benign(views, peaks, windows, seconds / DAY_SECONDS)
