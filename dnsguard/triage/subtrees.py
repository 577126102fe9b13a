"""Finds the subtrees of an incident's domain that carry the tunnel.

An incident's evidence includes ordinary queries too, which must not be taken for the tunnel.
"""

import math
from itertools import takewhile

from dnsguard.core.names import labels_of, wire_name
from dnsguard.core.times import SECOND
from dnsguard.core.windows import BYTES
from dnsguard.detect.evidence import EXACT_SUBTREE_NAMES, SUBTREE_LEVELS, SUBTREE_SAMPLE_STRIDE
from dnsguard.detect.incident import Incident, Trigger
from dnsguard.model.model import Model
from dnsguard.outputs.ecs import trigger_amount
from dnsguard.triage.senders import NOTABLE_BYTES

_HEAVY_SHARE = 0.1
_MIN_SAMPLES = 3


def is_below(name: bytes, parent: bytes) -> bool:
    """Return whether `name` is a subdomain of `parent`, and not `parent` itself."""
    labels = labels_of(name)
    return any(wire_name(labels[start:]) == parent for start in range(1, len(labels) + 1))


def tunnel_subtrees(incident: Incident, model: Model) -> dict[bytes, float]:
    """Return the tunnel's subtrees, each with its share of the incident's bytes.

    Each subtree is as deep as the evidence supports. The result is empty if the data is in the
    labels directly below the domain, or if the evidence has expired.
    """
    trigger, evidence, domain = incident.trigger, incident.evidence, incident.key[1:]
    if not trigger:
        return {}
    sizes = {bytes.fromhex(name): size for name, size in evidence.subtrees.items()}
    trigger_name = bytes.fromhex(trigger.name).lower()

    # In a large incident the sizes come from a sample, in which one name stands for many.
    max_name_bytes = evidence.costliest * (
        SUBTREE_SAMPLE_STRIDE if evidence.named_queries > EXACT_SUBTREE_NAMES else 1
    )

    def children(parent: bytes) -> list[bytes]:
        own = (name for name in sizes if name[1 + name[0] :] == parent)
        return [name for name in own if sizes[name] >= NOTABLE_BYTES]

    def deepest(name: bytes) -> list[bytes]:
        """Return the deepest subtrees that account for a name's traffic.

        Heavy children replace the name if they hold most of its bytes, or the triggering query.
        """
        large = [child for child in children(name) if sizes[child] >= _HEAVY_SHARE * sizes[name]]
        with_trigger = [child for child in large if is_below(trigger_name, child)]
        heavy = [
            child for child in large if child in with_trigger or sizes[child] > 2 * max_name_bytes
        ]
        if with_trigger or sum(sizes[child] for child in heavy) > sizes[name] / 2:
            return [found for child in heavy for found in deepest(child)]
        return [name]

    heavy_bytes = _HEAVY_SHARE * evidence.sampled_bytes
    trigger_bytes = trigger.features[trigger_amount(trigger)[0]]
    seconds = (evidence.last_time - evidence.first_time) / SECOND + 1
    ordinary_bytes = evidence.total - evidence.parts["new_names"]
    ordinary_bytes += _allowed_bytes(incident.key, trigger, model, seconds)

    def is_tunnel(name: bytes) -> bool:
        """Return whether a subtree carries the tunnel.

        The subtree must hold the triggering query and enough bytes, or be heavy beyond what
        repeated names and the baseline explain.
        """
        if is_below(trigger_name, name):
            return sizes[name] >= min(heavy_bytes, trigger_bytes / 2)
        return sizes[name] - ordinary_bytes >= heavy_bytes

    return {
        _narrowed(name, incident): sizes[name] / evidence.sampled_bytes
        for branch in children(domain)
        for name in deepest(branch)
        if is_tunnel(name)
    }


def _allowed_bytes(key: bytes, trigger: Trigger, model: Model, seconds: float) -> float:
    """Return how many bytes the domain's baseline permits in `seconds`.

    If a verdict has removed the baseline from the model, the copy in the trigger is used.
    """
    baselines = [(trigger.baseline["bytes"], trigger.window_seconds)]
    if (rows := model.rows_of([key]))[0] >= 0:
        baselines = [
            (float(model.baselines_at(index, rows, BYTES)[0]), rule.view.seconds)
            for index, rule in enumerate(model.rules)
            if rule.view.key == "domain"
        ] or baselines
    usual = min(size * math.ceil(seconds / span) for size, span in baselines)
    return model.baseline_multiple * usual


def _narrowed(subtree: bytes, incident: Incident) -> bytes:
    """Return the subtree, extended by the labels that all its sample names have in common.

    This applies only at the deepest level that the evidence counts, and with enough samples.
    """
    evidence = incident.evidence
    kept = evidence.first_name, evidence.costliest_name, *evidence.later_names
    names = {bytes.fromhex(name).lower() for name in kept if name}
    samples = [labels_of(name)[::-1] for name in names if is_below(name, subtree)]
    depth = len(labels_of(subtree)) - len(labels_of(incident.key[1:]))
    if depth < SUBTREE_LEVELS or len(samples) < _MIN_SAMPLES:
        return subtree
    common = takewhile(lambda labels: len(set(labels)) == 1, zip(*samples, strict=False))
    return wire_name([labels[0] for labels in common][::-1])
