"""The trees that count the labels seen under each key, all in one set-associative table.

Suppose that a node has had n visits with u distinct outcomes. An outcome seen m times has the
probability (m - 1/2) / (n + 1), and the escape to a new outcome has (1 + u/2) / (n + 1). Evicting
a child only removes the child's share, so the sum never passes 1. A child refers to its parent by
serial number, and a new node gets a fresh number, so no child outlives the counts that include it.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.jit import Ints, inline
from dnsguard.jit.hashing import avalanche
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import prefetch
from dnsguard.jit.set_associative import free_set_start, set_start, tag_of

NODE = np.dtype(
    [
        ("tag", "i4"),
        ("parent", "i4"),
        ("serial", "i4"),  # The serial number is 0 in an empty entry.
        ("visits", "i4"),  # This is also the node's count as an outcome of its parent.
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
    serial: Ints  # The last serial number that was assigned.

    @staticmethod
    def empty(size: int) -> "LabelTree":
        return LabelTree(aligned(size, NODE), np.zeros(1, np.int64))


@inline
def _set_start(tree: LabelTree, path: int) -> int:
    return set_start(avalanche(path), len(tree.nodes), WAYS)


@inline
def prefetch_node(tree: LabelTree, path: int) -> None:
    prefetch(tree.nodes, _set_start(tree, path), _SET_BYTES)


@inline
def _find(tree: LabelTree, path: int, parent: int) -> int:
    """Return the index of the node with the hash `path` and this parent serial number, or -1."""
    first, tag = _set_start(tree, path), tag_of(path)
    for way in range(first, first + WAYS):
        node = tree.nodes[way]
        if node["tag"] == tag and node["parent"] == parent and node["serial"]:
            return way
    return -1


@inline
def _to_front(tree: LabelTree, path: int, parent: int, found: int) -> int:
    """Move the node at index `found` to the front of its set, and return its new index.

    If `found` is -1, create the node, and evict the set's least recently used node.
    """
    nodes, first = tree.nodes, _set_start(tree, path)
    node = nodes[first]
    if found == first:
        return first
    if found < 0:
        found, tree.serial[0] = first + WAYS - 1, tree.serial[0] % (2**31 - 1) + 1
        serial, visits, outcomes, ends = tree.serial[0], 0, 0, 0
    else:
        old = nodes[found]
        serial, visits, outcomes, ends = old["serial"], old["visits"], old["outcomes"], old["ends"]
    free_set_start(nodes, first, found)
    node["tag"], node["parent"], node["serial"] = tag_of(path), parent, serial
    node["visits"], node["outcomes"], node["ends"] = visits, outcomes, ends
    return first


@inline
def find_root(tree: LabelTree, path: int) -> int:
    """Return the index of a root node, creating it if needed.

    Like any node index, the result is valid only until the next lookup.
    """
    found = _find(tree, path, 0)
    if found >= 0 and tree.nodes[found]["visits"] >= _MAX_VISITS:
        tree.nodes[found]["serial"], found = 0, -1  # Start afresh before a count can overflow.
    return _to_front(tree, path, 0, found)


@inline
def _count_outcome(node: np.void, count: int) -> float:
    """Count a visit to a node, and return the probability of an outcome seen `count` times.

    For a count of 0, the result is the probability of the escape to a new outcome.
    """
    visits, outcomes = node["visits"], node["outcomes"]
    node["visits"], node["outcomes"] = visits + 1, outcomes + (count == 0)
    return float((count - 0.5 if count else 1 + outcomes / 2) / (visits + 1))


@inline
def visit_child(tree: LabelTree, place: int, path: int) -> tuple[int, float, bool]:
    """Visit a node, and return its child's index, the child's probability and whether it is new.

    `path` is the child's hash. The caller must visit the child next, which updates its count.
    """
    node = tree.nodes[place]
    parent = node["serial"]
    found = _find(tree, path, parent)
    count = tree.nodes[found]["visits"] if found >= 0 else 0
    probability = _count_outcome(node, count)
    return _to_front(tree, path, parent, found), probability, count == 0


@inline
def visit_end(tree: LabelTree, place: int) -> tuple[float, bool]:
    """Count a name that ends at a node, and return that end's probability and whether it is new."""
    node = tree.nodes[place]
    ends = node["ends"]
    node["ends"] = ends + 1
    return _count_outcome(node, ends), ends == 0


@inline
def visit_member(tree: LabelTree, family: int, member: int) -> tuple[float, bool]:
    """Count a member of a one-level tree, and return its probability and whether it is new."""
    leaf, probability, is_new = visit_child(tree, find_root(tree, family), member)
    tree.nodes[leaf]["visits"] += 1
    return probability, is_new
