"""A drafter's recorded trees, as the draft table of one node budget."""

import numpy as np

from simlab.drafters.base import Drafter
from simlab.drafters.table import CLOSED, ENTRY_COLUMNS, KNOWN, MATCHED, NOTHING, DraftTable, new_table
from simlab.policies import Tree
from simlab.traces import RowGroup
from simlab.traces.forms.trees import tree_columns
from simlab.traces.row_group import Ragged, offsets_of

NO_TREES = "only a draft model, or a head that drafts one token a pass, grows trees."


def tree_refusal(drafter: Drafter, tree: Tree) -> str | None:
    """Why the drafter cannot answer this setting, if it cannot."""
    shape = tree.shape
    if len(drafter.parts) > 1:
        return "a stack drafts chains, and no trees."
    if not drafter.grows_trees:
        return NO_TREES
    if tree.nodes > shape.grown:
        return f"that tree grows {shape.grown} nodes in all. Lower nodes, or raise topk or steps."
    if shape not in drafter.trees:
        held = f"only the trees {'; '.join(held.spec for held in drafter.trees)}" if drafter.trees else "no tree"
        return f"it holds {held}. Record again with --tree {shape.spec}."
    return None


def tree_table(row_group: RowGroup, drafter: Drafter, tree: Tree) -> DraftTable:
    """Every tree takes all its passes and verifies all its nodes, however few tokens the budget has left."""
    sizes, ranks = (row_group[column].values for column in tree_columns(tree.shape))
    table, entries = new_table(row_group, NOTHING), np.zeros((len(sizes), ENTRY_COLUMNS), np.int32)
    entries[:, KNOWN], entries[:, CLOSED] = tree.steps, 1
    entries[:, MATCHED] = Ragged(ranks < tree.nodes, offsets_of(sizes)).sums()
    if not drafter.drafts_first_token:
        entries[table.offsets[:-1], KNOWN] = 0
    passes, nodes = np.full(tree.steps, tree.steps, np.int32), np.full(len(sizes), tree.nodes, np.int32)
    return table._replace(entries=entries, passes=passes, pass_rate=0, nodes=nodes)
