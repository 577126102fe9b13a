"""The meter's memory: trees of counts, all in one set-associative table.

With n earlier visits to a node, u distinct outcomes and m the count of one, that outcome has
probability (m - 1/2) / (n + 1), and the escape to a new one has (1 + u/2) / (n + 1). An evicted
child only takes its share away, so the sum never passes 1. A child belongs to its parent's serial
number, and a new node gets a fresh one, so that no child outlives the counts it was part of.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.jit import Ints, inline
from dnsguard.jit.hashing import avalanche
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import prefetch
from dnsguard.jit.set_associative import first_way, free_first_way, tag_of

NODE = np.dtype(
    [
        ("tag", "i4"),
        ("parent", "i4"),
        ("serial", "i4"),  # 0 in an empty entry.
        ("visits", "i4"),  # Also its count as an outcome of its parent.
        ("outcomes", "i4"),
        ("ends", "i4"),  # Visits at which the name ended here.
    ]
)
Nodes = Annotated[np.ndarray, NODE]
WAYS = 4
_SET_BYTES = WAYS * NODE.itemsize
_MAX_VISITS = 2**30


class LabelTree(NamedTuple):
    nodes: Nodes
    serial: Ints  # The last one given.

    @staticmethod
    def empty(size: int) -> "LabelTree":
        return LabelTree(aligned(size, NODE), np.zeros(1, np.int64))


@inline
def _first_way(tree: LabelTree, path: int) -> int:
    return first_way(avalanche(path), len(tree.nodes), WAYS)


@inline
def prefetch_node(tree: LabelTree, path: int) -> None:
    prefetch(tree.nodes, _first_way(tree, path), _SET_BYTES)


@inline
def _find(tree: LabelTree, path: int, parent: int) -> int:
    first, tag = _first_way(tree, path), tag_of(path)
    for way in range(first, first + WAYS):
        node = tree.nodes[way]
        if node["tag"] == tag and node["parent"] == parent and node["serial"]:
            return way
    return -1


@inline
def _to_front(tree: LabelTree, path: int, parent: int, found: int) -> int:
    """The new place of what `_find` found, or of a new node that evicts the least recently used."""
    nodes, first = tree.nodes, _first_way(tree, path)
    node = nodes[first]
    if found == first:
        return first
    if found < 0:
        found, tree.serial[0] = first + WAYS - 1, tree.serial[0] % (2**31 - 1) + 1
        serial, visits, outcomes, ends = tree.serial[0], 0, 0, 0
    else:
        old = nodes[found]
        serial, visits, outcomes, ends = old["serial"], old["visits"], old["outcomes"], old["ends"]
    free_first_way(nodes, first, found)
    node["tag"], node["parent"], node["serial"] = tag_of(path), parent, serial
    node["visits"], node["outcomes"], node["ends"] = visits, outcomes, ends
    return first


@inline
def find_root(tree: LabelTree, path: int) -> int:
    """The place of a node with no parent. Like any place, it holds only until the next look-up."""
    found = _find(tree, path, 0)
    if found >= 0 and tree.nodes[found]["visits"] >= _MAX_VISITS:
        tree.nodes[found]["serial"], found = 0, -1  # Start afresh before a count can overflow.
    return _to_front(tree, path, 0, found)


@inline
def _choice(node: np.void, count: int) -> float:
    """Count a visit, and return the probability of an outcome seen `count` times, or of escape."""
    visits, outcomes = node["visits"], node["outcomes"]
    node["visits"], node["outcomes"] = visits + 1, outcomes + (count == 0)
    return float((count - 0.5 if count else 1 + outcomes / 2) / (visits + 1))


@inline
def visit_child(tree: LabelTree, place: int, path: int) -> tuple[int, float, bool]:
    """The child at `path`, its probability, and whether that is an escape. Visit the child next."""
    node = tree.nodes[place]
    parent = node["serial"]
    found = _find(tree, path, parent)
    count = tree.nodes[found]["visits"] if found >= 0 else 0
    probability = _choice(node, count)
    return _to_front(tree, path, parent, found), probability, count == 0


@inline
def visit_end(tree: LabelTree, place: int) -> tuple[float, bool]:
    node = tree.nodes[place]
    ends = node["ends"]
    node["ends"] = ends + 1
    return _choice(node, ends), ends == 0


@inline
def visit_member(tree: LabelTree, family: int, member: int) -> tuple[float, bool]:
    """The probability of a member of a flat family, and whether that is an escape."""
    leaf, probability, is_new = visit_child(tree, find_root(tree, family), member)
    tree.nodes[leaf]["visits"] += 1
    return probability, is_new
