"""Finds the longest suffix of a growing history that occurred in it before, and its latest occurrence.

The tree holds what precedes each position, newest token first, to a fixed depth. A stretch with no fork is one edge, so
a position adds at most two nodes. An edge's tokens are read from the history, at the position that last passed it.
"""

from typing import NamedTuple

import numpy as np

from simlab.drafters.hashing import bits_for, slot_of
from simlab.drafters.kernels import kernel

_NODES, _BITS, _ADDED = range(3)
_DEPTH, _LAST = range(2)


class SuffixTree(NamedTuple):
    edge_keys: np.ndarray  # a hash table, keyed by a node and the first token of an edge from it
    children: np.ndarray  # the node at the end of each of those edges; 0 is empty, and the root
    nodes: np.ndarray  # each one's _DEPTH, and the _LAST end that its tokens preceded
    counts: np.ndarray
    depth: int


def new_tree(tokens: int, depth: int) -> SuffixTree:
    """A tree for histories of up to this many tokens."""
    slots, nodes = 1 << bits_for(2 * tokens), np.zeros((2 * tokens + 1, 2), np.int32)
    return SuffixTree(np.zeros(slots, np.int64), np.zeros(slots, np.int32), nodes, np.zeros(3, np.int64), depth)


@kernel
def empty(tree: SuffixTree, tokens: int) -> None:
    """Start on a history of up to this many tokens."""
    tree.counts[_NODES], tree.counts[_BITS], tree.counts[_ADDED] = 1, bits_for(2 * tokens), 0
    tree.children[: 1 << tree.counts[_BITS]] = 0


@kernel
def _edge(tree: SuffixTree, node: int, token: int) -> int:
    """The slot of this edge, whose child is 0 if it is new."""
    key, bits = node << 31 | token, tree.counts[_BITS]
    slot = slot_of(key, bits)
    while tree.children[slot] and tree.edge_keys[slot] != key:
        slot = slot + 1 & (1 << bits) - 1
    tree.edge_keys[slot] = key
    return slot


@kernel
def _new_node(tree: SuffixTree, depth: int, last: int) -> int:
    node = tree.counts[_NODES]
    tree.nodes[node, _DEPTH], tree.nodes[node, _LAST], tree.counts[_NODES] = depth, last, node + 1
    return node


@kernel
def _add(tree: SuffixTree, history: np.ndarray, end: int) -> tuple[int, int]:
    node = length = source = 0
    while length < min(tree.depth, end):
        slot = _edge(tree, node, history[end - 1 - length])
        child = int(tree.children[slot])
        if not child:
            tree.children[slot] = _new_node(tree, min(tree.depth, end), end)
            break
        source, length = int(tree.nodes[child, _LAST]), length + 1
        while length < tree.nodes[child, _DEPTH] and history[source - 1 - length] == history[end - 1 - length]:
            length += 1
        if length < tree.nodes[child, _DEPTH]:
            tree.children[slot] = node = _new_node(tree, length, end)
            tree.children[_edge(tree, node, history[source - 1 - length])] = child
        else:
            tree.nodes[child, _LAST], node = end, child
    return length, source


@kernel
def longest_match(tree: SuffixTree, history: np.ndarray, end: int) -> tuple[int, int]:
    """The match's length, and where its latest occurrence ends. `end` must grow from call to call."""
    length = source = 0
    for added in range(tree.counts[_ADDED] + 1, end + 1):
        length, source = _add(tree, history, added)
    tree.counts[_ADDED] = end
    return length, source
