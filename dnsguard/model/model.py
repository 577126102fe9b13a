"""The model: a rule for each active view, the baselines, and the file that holds them.

The file is a zip of numpy arrays with a JSON header. Nothing in it is pickled.
"""

import json
import struct
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from dnsguard.core.keys import pack_keys, unpack_keys
from dnsguard.core.stored_names import fields_from, stored_form
from dnsguard.core.windows import BURST, FEATURES, METER_VERSION
from dnsguard.errors import InputError
from dnsguard.model.classifier import Net, closed_form
from dnsguard.model.views import View

FORMAT_VERSION = 2
CERTAIN_MULTIPLE = 8  # An incident is certain at this many times the game's value.
STARTER_PATH = Path(__file__).parents[1] / "data" / "starter.npz"

_ALL = slice(None)
_LOAD_ERRORS = OSError, EOFError, ValueError, KeyError, TypeError, struct.error, zipfile.BadZipFile

Draw = Literal["day", "window"]


@dataclass(frozen=True)
class Rule:
    """One view's classifier. A rule with no value uses its neural net alone, as in the paper."""

    view: View
    # The game's value: the most that an attacker can expect to gain in one window of the view,
    # through a key with no baseline.
    value: float | None = None
    # The game's value for a key with a baseline, counted beyond the key's baseline limit.
    cover_value: float | None = None
    net: Net | None = None
    # The fraction by which the net cuts the gain of an attacker who hides in benign traffic,
    # compared with the closed-form solution.
    net_gain: float = 0.0

    def probability(
        self, features: np.ndarray, limits: np.ndarray, has_baseline: np.ndarray
    ) -> np.ndarray:
        """Return the probability of flagging each row of features, given its baseline limits."""
        excess = np.maximum(features - limits, 0)
        if self.value is None or self.cover_value is None:
            chance = self.net(excess[:, self.view.columns]) if self.net else np.zeros(len(excess))
        else:
            reward = self.view.reward_of(excess)
            value = np.where(has_baseline, self.cover_value, self.value)
            chance = closed_form(reward, value)
            if self.net:
                scored = np.flatnonzero(reward > self.value)
                floor = np.where(has_baseline[scored], 0, chance[scored])
                chance[scored] = np.maximum(floor, self.net(excess[scored][:, self.view.columns]))
            chance[reward >= CERTAIN_MULTIPLE * value] = 1
        chance[features[:, BURST] >= self.burst_threshold(limits[:, BURST])] = 1
        return chance

    def burst_threshold(self, burst_limits: np.ndarray) -> np.ndarray:
        """Return the bursts that make an incident certain, as float32 to match the key table."""
        return (burst_limits + (self.view.certain_burst or np.inf)).astype(np.float32)

    def scaled(self, factor: float) -> "Rule":
        """Return a rule that tolerates `factor` times as much traffic. Bursts are not scaled."""
        gain = factor ** len(self.view.reward)
        return replace(
            self,
            value=self.value and self.value * gain,
            cover_value=self.cover_value and self.cover_value * gain,
            net=self.net and replace(self.net, scale=self.net.scale * factor),
        )


@dataclass(frozen=True)
class Learning:
    """The history that a model was learned from, and the history that it still needs."""

    history_hours: float = 0.0
    history_end: int | None = None  # The end of the history, in epoch seconds.
    learning_hours: float | None = None
    # The hours of history that each inactive view needs, by the view's name.
    waiting: dict[str, float] = field(default_factory=dict)
    phi: float | None = None
    incidents_per_day: float | None = None
    # The expected rate is estimated on traffic held out from the baselines.
    expected_incidents_per_day: float | None = None
    is_starter: bool = True
    is_learning: bool = True  # True while the rules are the starter's or the baselines may grow.
    settings_digest: str = ""  # A digest of the settings and exclusions used in learning.
    # For each client whose weight was capped, its daily false incidents beyond its share. The keys
    # in this field and in `to_review` are in hex.
    capped_clients: dict[str, float] = field(default_factory=dict)
    # The domains whose baselines rest on one or two clients, largest first, with those clients.
    to_review: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    rules: tuple[Rule, ...]
    draw: Draw = "day"
    baseline_multiple: float = 0.0
    keys: list[bytes] = field(default_factory=list)
    # Each key's largest earlier window, in an array of the shape (keys, rules, features).
    baselines: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 0), np.float32))
    learning: Learning = field(default_factory=Learning)
    generation: int = 0

    def check(self) -> "Model":
        """Return the model, or raise ValueError if it is inconsistent, as an import may be."""
        shape = len(self.keys), len(self.rules), len(FEATURES)
        if not self.rules or (self.keys and self.baselines.shape != shape):
            raise ValueError("its rules and baselines do not match")
        values = [v for rule in self.rules for v in (rule.value, rule.cover_value) if v is not None]
        extremes = self.baselines.min(initial=0), self.baselines.max(initial=0)
        numbers = np.array([*extremes, *values, self.baseline_multiple], float)
        if not (np.isfinite(numbers).all() and (numbers >= 0).all() and all(self.keys)):
            raise ValueError("it holds a number or a key that cannot be")
        return self

    def baselines_at(self, rule: int, rows: np.ndarray, feature: int | slice = _ALL) -> np.ndarray:
        """Return a rule's baselines in the given rows, with zeros where a row is -1."""
        if not self.keys:
            return np.zeros((len(rows), len(FEATURES)))[:, feature]
        baselines = self.baselines[rows, rule, feature].astype(np.float64)
        baselines[rows < 0] = 0
        return baselines

    def baseline_limits(
        self, rule: int, rows: np.ndarray, feature: int | slice = _ALL
    ) -> np.ndarray:
        """Return the traffic that a rule ignores for each row: a multiple of the baseline."""
        return self.baseline_multiple * self.baselines_at(rule, rows, feature)

    def probability(self, rule: int, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the probability that a rule flags each window, given its key's baseline row."""
        return self.rules[rule].probability(features, self.baseline_limits(rule, rows), rows >= 0)

    def scaled(self, factor: float) -> "Model":
        return replace(self, rules=tuple(rule.scaled(factor) for rule in self.rules))

    def rows_of(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return the baseline row of each key, or -1 for a key with no baseline."""
        rows = dict(zip(self.keys, range(len(self.keys)), strict=True))
        return np.array([rows.get(key, -1) for key in keys], np.int64)

    def without_keys(self, keys: Collection[bytes]) -> "Model":
        if not keys:
            return self
        kept = [row for row, key in enumerate(self.keys) if key not in keys]
        return replace(self, keys=[self.keys[row] for row in kept], baselines=self.baselines[kept])

    def with_minimum_baselines(self, floors: Sequence[tuple[bytes, np.ndarray]]) -> "Model":
        """Return a model in which each given key's baselines are at least the given array.

        Each array has the shape (rules, features). A key with no baseline gets one.
        """
        if not floors:
            return self
        keys, minimums = zip(*floors, strict=True)
        model = replace(self, keys=list(dict.fromkeys([*self.keys, *keys])))
        baselines = np.zeros((len(model.keys), len(self.rules), len(FEATURES)), np.float32)
        if self.keys:
            baselines[: len(self.keys)] = self.baselines
        np.maximum.at(baselines, model.rows_of(keys), np.array(minimums, np.float32))
        return replace(model, baselines=baselines)

    def save(self, file: IO[bytes]) -> None:
        header = {
            "format": FORMAT_VERSION,
            "meter": METER_VERSION,
            "draw": self.draw,
            "baseline_multiple": self.baseline_multiple,
            "generation": self.generation,
            "learning": stored_form(self.learning),
            "rules": [asdict(rule) for rule in self.rules],
        }
        text = json.dumps(header, default=np.ndarray.tolist).encode()
        header_bytes, keys = (
            np.frombuffer(part, np.uint8) for part in (text, pack_keys(self.keys))
        )
        np.savez(file, header=header_bytes, keys=keys, baselines=self.baselines)

    @staticmethod
    def load(path: Path) -> "Model":
        try:
            with np.load(path) as file:
                header = json.loads(file["header"].tobytes())
                if header["format"] > FORMAT_VERSION:
                    raise InputError(f"{path} was written by a newer dnsguard. Upgrade dnsguard.")
                if header["meter"] != METER_VERSION:
                    raise InputError(f"{path} was learned with another meter. Train a new state.")
                return Model(
                    tuple(map(_rule_from_json, header["rules"])),
                    header["draw"],
                    header["baseline_multiple"],
                    unpack_keys(file["keys"].tobytes()),
                    file["baselines"],
                    Learning(**fields_from(header["learning"])),
                    header["generation"],
                ).check()
        except _LOAD_ERRORS as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, or no model"
            raise InputError(f"Cannot read the model {path}: {cause}.") from None


def _rule_from_json(saved: dict[str, Any]) -> Rule:
    view = saved["view"] | {part: tuple(saved["view"][part]) for part in ("features", "reward")}
    if net := saved["net"]:
        weights, biases = (tuple(map(np.array, net[part])) for part in ("weights", "biases"))
        net = Net(np.array(net["scale"]), weights, biases, np.array(net["skip"]))
    return Rule(View(**view), saved["value"], saved["cover_value"], net, saved["net_gain"])
