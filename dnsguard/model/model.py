"""The model: a rule for each active view, the baselines, and the file that holds them.

The file is a zip of numpy arrays with a JSON header. Nothing in it is pickled.

A key's room is the most bytes that an attacker can expect to move through it undetected in one
window of a view. It is stored as an offset and a value, which add up to it. A tier is a domain's
class of popularity: unlisted, top million, top 10,000 or reverse zone. A provisional baseline is
one that a domain earns after the learning period, by being seen unflagged on several days.
"""

import functools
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
from dnsguard.core.tiers import REVERSE, TIERS, TOP_10K, UNLISTED
from dnsguard.core.windows import BURST, FEATURES, METER_VERSION, with_all_features
from dnsguard.errors import InputError
from dnsguard.model.classifier import Net, closed_form
from dnsguard.model.context_net import CERTAIN_MULTIPLE, ContextNet, flag_probability
from dnsguard.model.views import View

FORMAT_VERSION = 3
STARTER_PATH = Path(__file__).parents[1] / "data" / "starter.npz"

_ALL = slice(None)
_LOAD_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    struct.error,
    zipfile.BadZipFile,
)

Draw = Literal["day", "window"]


@dataclass(frozen=True)
class Rule:
    """One view's classifier, which is of one of three kinds.

    With `tier_rooms`, each key has an offset and a value of its own, from `context_net` or
    scaled from a shorter view's. With only a value, a formula gives them. With no value, `net`
    decides alone, as in the paper, or only bursts are flagged if there is no net.
    """

    view: View
    # The game's value: the most that an attacker can expect to gain in one window of the view,
    # through an unlisted key with no baseline.
    value: float | None = None
    # The value for a key with a baseline, counted beyond the key's baseline limit. With context,
    # only a key that has had a benign verdict is given this.
    cover_value: float | None = None
    net: Net | None = None
    # The fraction by which the net cuts the gain of an attacker who hides in benign traffic,
    # compared with the closed-form solution.
    net_gain: float = 0.0
    context_net: ContextNet | None = None
    # The offset and the value of a key with no baseline, in a row for each tier.
    tier_rooms: np.ndarray | None = None
    # For each tier, the burst that a key with no baseline may have on top of `certain_burst`.
    tier_bursts: tuple[float, ...] = (0.0,) * len(TIERS)

    def with_net(self, net: ContextNet, cover_ratio: float) -> "Rule":
        """Return the rule with its rooms decided by a net."""
        rooms = net(net.reference_contexts())
        value = float(rooms[UNLISTED].sum())
        return replace(
            self, value=value, cover_value=cover_ratio * value, context_net=net, tier_rooms=rooms
        )

    def probability(
        self,
        features: np.ndarray,
        limits: np.ndarray,
        has_baseline: np.ndarray,
        rooms: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the probability of flagging each row of features, given its baseline limits.

        A rule with context needs `rooms` too: the offset and the value of each row's key.
        """
        excess = np.maximum(features - limits, 0)
        if rooms is not None:
            chance = flag_probability(self.view.reward_of(features), *rooms.T)
        elif self.value is None or self.cover_value is None:
            chance = self.net(excess[:, self.view.columns]) if self.net else np.zeros(len(excess))
        else:
            reward = self.view.reward_of(excess)
            value = np.where(has_baseline, self.cover_value, self.value)
            chance = closed_form(reward, value)
            if self.net:  # Version 0.2 learned such nets, for keys with a baseline.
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
            context_net=self.context_net
            and replace(self.context_net, scale=self.context_net.scale * factor),
            tier_rooms=None if self.tier_rooms is None else self.tier_rooms * factor,
        )


def with_verdict_rooms(rule: Rule, rooms: np.ndarray, verdict_limits: np.ndarray) -> np.ndarray:
    """Return rooms that are at least what benign verdicts give. A limit of -1 means no verdict.

    A key that an analyst judged benign gets all the room that the configuration allows.
    """
    vouched = np.column_stack([verdict_limits, np.full(len(rooms), rule.cover_value)])
    is_wider = (verdict_limits >= 0) & (vouched.sum(axis=1) > rooms.sum(axis=1))
    return np.where(is_wider[:, None], vouched, rooms)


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
    # The domains whose baselines rest on one or two clients, oddest first, with those clients.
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
    # Each key's offset and value under each rule that has context, in the shape (keys, rules, 2).
    rooms: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 2), np.float32))
    # The domains whose baselines come from after the learning period. Queries under these domains
    # are still charged to their clients too.
    provisional: frozenset[bytes] = frozenset()

    @functools.cached_property
    def key_kinds(self) -> np.ndarray:
        return np.fromiter((key[0] for key in self.keys), np.uint8, len(self.keys))

    @property
    def has_context(self) -> bool:
        return any(rule.tier_rooms is not None for rule in self.rules)

    def check(self) -> "Model":
        """Return the model, or raise ValueError if it is inconsistent, as an import may be."""
        shape = len(self.keys), len(self.rules), len(FEATURES)
        if not self.rules or (self.keys and self.baselines.shape != shape):
            raise ValueError("its rules and baselines do not match")
        values = [v for rule in self.rules for v in (rule.value, rule.cover_value) if v is not None]
        tier_rooms = [rule.tier_rooms for rule in self.rules if rule.tier_rooms is not None]
        if (
            (self.keys and tier_rooms and self.rooms.shape != (*shape[:2], 2))
            or any(rooms.shape != (len(TIERS), 2) for rooms in tier_rooms)
            or any(len(rule.tier_bursts) != len(TIERS) for rule in self.rules)
        ):
            raise ValueError("its rules and rooms do not match")
        arrays = self.baselines, self.rooms, *tier_rooms, *(r.tier_bursts for r in self.rules)
        extremes = [
            x for a in map(np.asarray, arrays) for x in (a.min(initial=0), a.max(initial=0))
        ]
        numbers = np.array([*extremes, *values, self.baseline_multiple], float)
        if not (np.isfinite(numbers).all() and (numbers >= 0).all() and all(self.keys)):
            raise ValueError("it holds a number or a key that cannot be")
        return self

    def baselines_at(self, rule: int, rows: np.ndarray, feature: int | slice = _ALL) -> np.ndarray:
        """Return a rule's baselines in the given rows, with zeros where a row is negative."""
        if not self.keys:
            return np.zeros((len(rows), len(FEATURES)))[:, feature]
        baselines = self.baselines[np.maximum(rows, 0), rule, feature].astype(np.float64)
        baselines[rows < 0] = 0
        return baselines

    def baseline_limits(
        self, rule: int, rows: np.ndarray, feature: int | slice = _ALL
    ) -> np.ndarray:
        """Return the traffic that a rule ignores for each row: a multiple of the baseline."""
        limits = self.baseline_multiple * self.baselines_at(rule, rows)
        limits[rows < 0, BURST] = np.take(self.rules[rule].tier_bursts, -1 - rows[rows < 0])
        return limits[:, feature]

    def rooms_at(self, rule: int, rows: np.ndarray) -> np.ndarray:
        """Return each row's offset and value, as two columns, under a rule that bounds bytes."""
        own, is_known = self.rules[rule], rows >= 0
        if own.tier_rooms is None:
            offsets = own.view.reward_of(self.baseline_limits(rule, rows))
            values = np.where(is_known, own.cover_value or 0, own.value or 0)
            return np.column_stack([offsets, values])
        rooms = own.tier_rooms[np.maximum(-1 - rows, 0)]
        if is_known.any():
            rooms[is_known] = self.rooms[rows[is_known], rule]
        return rooms

    def probability(self, rule: int, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the probability that a rule flags each window, given its key's baseline row."""
        own = self.rules[rule]
        rooms = None if own.tier_rooms is None else self.rooms_at(rule, rows)
        return own.probability(features, self.baseline_limits(rule, rows), rows >= 0, rooms)

    def scaled(self, factor: float) -> "Model":
        rules = tuple(rule.scaled(factor) for rule in self.rules)
        return replace(self, rules=rules, rooms=self.rooms * np.float32(factor))

    def for_ranking(self, popular_domains: str | None) -> "Model":
        """Return the model as it acts under a setting of `popular_domains`.

        With no ranking every domain is in the top tier, so that tier's room gives the bound.
        """
        rules = list(self.rules)
        for index, rule in enumerate(rules if popular_domains is None else ()):
            if rule.view.key == "domain":
                rules[index] = rule = replace(rule, tier_bursts=Rule.tier_bursts)
                if rule.tier_rooms is not None:
                    rooms = rule.tier_rooms.copy()
                    rooms[:REVERSE] = rooms[TOP_10K]
                    rules[index] = replace(
                        rule, tier_rooms=rooms, value=rooms[TOP_10K].sum().item()
                    )
        return replace(self, rules=tuple(rules))

    def rows_of(self, keys: Sequence[bytes], tiers: np.ndarray | int = UNLISTED) -> np.ndarray:
        """Return the baseline row of each key, which for a key with no baseline is -1 - tier."""
        rows = dict(zip(self.keys, range(len(self.keys)), strict=True))
        found = np.array([rows.get(key, -1) for key in keys], np.int64)
        return np.where(found >= 0, found, -1 - tiers)

    def without_keys(self, keys: Collection[bytes]) -> "Model":
        if not keys:
            return self
        kept = [row for row, key in enumerate(self.keys) if key not in keys]
        return replace(
            self,
            keys=[self.keys[row] for row in kept],
            baselines=self.baselines[kept],
            rooms=self.rooms[kept] if len(self.rooms) else self.rooms,
            provisional=self.provisional.difference(keys),
        )

    def with_minimum_baselines(self, floors: Sequence[tuple[bytes, np.ndarray]]) -> "Model":
        """Return a model in which each given key's baselines are at least the given array.

        Each array has the shape (rules, features). A key with no baseline gets one. The keys'
        rooms become at least what a benign verdict gives.
        """
        if not floors:
            return self
        keys, minimums = zip(*floors, strict=True)
        model = replace(self, keys=list(dict.fromkeys([*self.keys, *keys])))
        shape = len(model.keys), len(self.rules)
        vouched, rooms = np.zeros((*shape, len(FEATURES)), np.float32), np.zeros((*shape, 2), "f4")
        np.maximum.at(vouched, rows := model.rows_of(keys), np.array(minimums, np.float32))
        if self.keys and self.has_context:
            rooms[: len(self.keys)] = self.rooms
        for index, rule in enumerate(self.rules):
            if rule.tier_rooms is not None:
                limits = self.baseline_multiple * rule.view.reward_of(vouched[rows, index])
                rooms[rows, index] = with_verdict_rooms(rule, rooms[rows, index], limits)
        if self.keys:
            np.maximum(vouched[: len(self.keys)], self.baselines, out=vouched[: len(self.keys)])
        provisional = self.provisional.difference(keys)
        return replace(model, baselines=vouched, rooms=rooms, provisional=provisional)

    def save(self, file: IO[bytes]) -> None:
        """Write the model as a zip of numpy arrays, with the rules in a JSON header."""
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
        np.savez(
            file,
            header=np.frombuffer(text, np.uint8),
            keys=np.frombuffer(pack_keys(self.keys), np.uint8),
            baselines=self.baselines,
            rooms=self.rooms,
            provisional=np.frombuffer(pack_keys(sorted(self.provisional)), np.uint8),
        )

    @staticmethod
    def load(path: Path) -> "Model":
        """Read a model. Raise InputError if it is unreadable, too new or from another meter."""
        try:
            with np.load(path) as file:
                header = json.loads(file["header"].tobytes())
                if header["format"] > FORMAT_VERSION:
                    raise InputError(f"{path} was written by a newer dnsguard. Upgrade dnsguard.")
                if header["meter"] != METER_VERSION:
                    raise InputError(f"{path} was learned with another meter. Train a new state.")
                model = Model(
                    tuple(map(_rule_from_json, header["rules"])),
                    header["draw"],
                    header["baseline_multiple"],
                    unpack_keys(file["keys"].tobytes()),
                    with_all_features(file["baselines"]),
                    Learning(**fields_from(header["learning"])),
                    header["generation"],
                )
                if "rooms" in file:  # Format 2 had no context.
                    provisional = frozenset(unpack_keys(file["provisional"].tobytes()))
                    model = replace(model, rooms=file["rooms"], provisional=provisional)
                return model.check()
        except _LOAD_ERRORS as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, or no model"
            raise InputError(f"Cannot read the model {path}: {cause}.") from None


def _rule_from_json(saved: dict[str, Any]) -> Rule:
    """Rebuild a rule from a model file's header. Fields that format 2 lacks get their defaults."""
    view = saved["view"] | {part: tuple(saved["view"][part]) for part in ("features", "reward")}
    if net := saved["net"]:
        weights, biases = (tuple(map(np.array, net[part])) for part in ("weights", "biases"))
        net = Net(np.array(net["scale"]), weights, biases, np.array(net["skip"]))
    rule = Rule(View(**view), saved["value"], saved["cover_value"], net, saved["net_gain"])
    if context_net := saved.get("context_net"):
        parts: dict[str, Any] = {
            name: np.array(x) if isinstance(x, list) else x for name, x in context_net.items()
        }
        rule = replace(rule, context_net=ContextNet(**parts))
    if tier_rooms := saved.get("tier_rooms"):
        rule = replace(rule, tier_rooms=np.array(tier_rooms, float))
    return replace(rule, tier_bursts=tuple(saved.get("tier_bursts", rule.tier_bursts)))
