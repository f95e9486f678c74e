"""The shape of a draft tree, as SGLang and EAGLE-2 grow one. docs/recording.md has the rule."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_TREE_STEPS, MAX_TREE_TOPK, MAX_TREES, check_range


class TreeShape(NamedTuple):
    topk: int  # A node has this many children, and a step expands this many nodes.
    steps: int  # The drafter makes this many passes, so this is the tree's depth.

    @property
    def spec(self) -> str:
        return f"topk={self.topk},steps={self.steps}"

    @property
    def grown(self) -> int:
        """The number of nodes that the steps make. The target verifies the best of them."""
        return self.topk + (self.steps - 1) * self.topk**2


TreeLike = TreeShape | str | dict[str, int]
Trees = TreeLike | Iterable[TreeLike]

_SETTING = re.compile(r"(topk|steps)=(\d{1,9})(?:\.0)?")


def parse_tree(tree: TreeLike) -> TreeShape:
    """Return the shape that text such as `topk=4,steps=5` names, and check it against the limits."""
    fields = tree._asdict() if isinstance(tree, TreeShape) else tree
    text = ",".join(f"{key}={value}" for key, value in fields.items()) if isinstance(fields, dict) else str(fields)
    matches = [_SETTING.fullmatch(part) for part in "".join(text.lower().split()).removeprefix("tree:").split(",")]
    values = {match[1]: int(match[2]) for match in matches if match}
    if len(matches) != 2 or len(values) != 2:
        hint = " One recording answers every number of nodes, so leave that out." if "nodes" in text else ""
        raise SimlabError(f"A tree is written as topk=4,steps=5, not as '{text:.60}'.{hint}")
    shape = TreeShape(**values)
    check_range("A tree's topk", shape.topk, 1, MAX_TREE_TOPK)
    check_range("A tree's steps", shape.steps, 1, MAX_TREE_STEPS)
    return shape


def parse_trees(trees: Trees) -> tuple[TreeShape, ...]:
    """Return the distinct shapes, sorted so that the order of the options changes nothing."""
    listed = [trees] if isinstance(trees, TreeShape | str | dict) else trees
    shapes = sorted({parse_tree(tree) for tree in listed})
    if len(shapes) > MAX_TREES:
        raise SimlabError(f"A trace holds up to the limit of {MAX_TREES} trees. Give fewer.")
    return tuple(shapes)
