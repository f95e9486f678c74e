"""Works out what a recorded drafter would draft if it could choose only among some of the tokens.

A greedy drafter takes its best token that is left, and the trace's `top_ids` and `target_rank` say which that is. What
it drafts after a token that has changed was never recorded, and neither are its new probabilities.
"""

from collections.abc import Iterable
from itertools import dropwhile
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, read_text
from simlab.core.records import count
from simlab.traces.encode import TARGET_RANK
from simlab.traces.trace import Trace, TraceLike, load_trace

_MOST_GUESSED = 0.02  # Each guess can cost a round some tokens, so a what-if with a larger share of them is refused.
_UNKNOWN = 2**31 - 1  # This id stands for a token that is not known, and is taken to be wrong.
_TABLE_COLUMNS = (2, 3)  # Such short lines are rows of a table, as of ids and counts, and not a wrapped list.
_DROPPED_KEYS = ("signals", "own_signals", "trees", "shard")


class _Cut:
    def __init__(self, kept: set[int]) -> None:
        self.kept, self.guessed = kept, 0

    def token(self, draft: dict[str, Any], at: int, target: int | None = None, rank: int | None = None) -> int:
        """Return the token that takes this place in a draft. `target` is the output's, if the draft is right so far."""
        ranked = [draft["draft"][at], *map(int, draft["top_ids"][at] if "top_ids" in draft else ())]
        if (best := next((token for token in ranked if token in self.kept), None)) is not None:
            return best
        if target is not None and target in self.kept:
            if rank is not None and rank <= len({*ranked}):  # Every token above the target's is cut.
                return target
            self.guessed += 1
        return _UNKNOWN

    def spine(self, request: dict[str, Any]) -> dict[str, Any]:
        output, ranks, branches = request["output"], request.get(TARGET_RANK), {}
        draft = [self.token(request, at, token, ranks[at] if ranks else None) for at, token in enumerate(output)]
        for place, branch in request["branches"].items():
            if draft[int(place)] == request["draft"][int(place)]:  # A branch holds up to its first token that is cut.
                size = next((at for at, token in enumerate(branch["draft"]) if token not in self.kept), None)
                branches[place] = {"draft": branch["draft"][:size]}
        return {"draft": draft, "branches": branches}

    def proposals(self, recorded: list[dict[str, Any]], output: list[int], ranks: list[int] | None) -> list[Any]:
        """Cut a head's proposals. Where the cut makes a wrong token right, the rest of that draft is a guess."""
        proposals = []
        for start, proposal in enumerate(recorded):
            draft: list[int] = []
            for at, token in enumerate(proposal["draft"]):
                right_so_far = (
                    start + at < len(output) and draft == proposal["draft"][:at] == output[start : start + at]
                )
                target = output[start + at] if right_so_far else None
                draft.append(self.token(proposal, at, target, ranks[start] if ranks and not at else None))
                self.guessed += token != draft[-1] == target and at + 1 < len(proposal["draft"])
            proposals.append({"draft": draft, "passes": proposal["passes"]})
        return proposals

    def request(self, request: dict[str, Any]) -> dict[str, Any]:
        cut: dict[str, Any] = {
            key: request[key] for key in ("id", "group", "turn", "prompt", "output", "text") if key in request
        }
        if "draft" in request:
            return cut | self.spine(request)
        cut["proposals"] = self.proposals(request["proposals"], cut["output"], request.get(TARGET_RANK))
        narrower = request.get("narrower", {})
        return cut | {"narrower": {width: self.proposals(one, cut["output"], None) for width, one in narrower.items()}}


def _is_heading(words: list[str]) -> bool:
    return not words[0].lstrip("+-")[:1].isdecimal() and 2 * sum(map(str.isdecimal, words)) <= len(words)


def _read_list(path: PathLike) -> list[int]:
    """Read a list of numbers, below any title or heading."""
    rows = [line.translate(str.maketrans('[],;"', "     ")).split() for line in read_text(path).splitlines()]
    rows = list(dropwhile(_is_heading, filter(None, rows)))
    if len(rows) > 2 and max(map(len, rows)) in _TABLE_COLUMNS:
        raise SimlabError(
            f"{path} has several columns, or marks between thousands. Keep only the ids, one on each line."
        )
    return [count(word, "a token id", str(path)) for row in rows for word in row]


def _ids(vocabulary: int | Iterable[int] | PathLike) -> set[int]:
    if isinstance(vocabulary, int | np.integer):
        return set(range(min(int(vocabulary), 2**22)))
    if isinstance(vocabulary, Iterable) and not isinstance(vocabulary, str):
        given = vocabulary.tolist() if hasattr(vocabulary, "tolist") else vocabulary
        numbers = [count(int(number), "a token id", "The vocabulary") for number in given]
    else:
        numbers = _read_list(vocabulary)
    is_mask = len(numbers) > 2 and max(numbers) <= 1
    return set(np.flatnonzero(numbers).tolist() if is_mask else numbers)


@public
def cut_vocabulary(trace: TraceLike, vocabulary: int | Iterable[int] | PathLike) -> Trace:
    """Return the trace that a greedy draft model or head would give if it drafted only from `vocabulary`.

    That is token ids, a mask over the ids, a file that lists them, or a number N for the ids below N. The new trace has
    no signals, so it answers only the policies that read none.
    """
    trace, cut = load_trace(trace), _Cut(_ids(vocabulary))
    header = trace.header
    if header.kind not in ("autoregressive", "head") or header.sampled_drafts:
        raise SimlabError(
            f"{trace.source} does not hold the greedy drafts of a draft model or a head. Record with --draft-sampling "
            "greedy, or record the smaller vocabulary itself with --draft-logits."
        )
    if not cut.kept:
        raise SimlabError("The vocabulary holds no token.")
    tokens = sum(len(cut.request(request)["output"]) for request in trace.requests())
    if cut.guessed > _MOST_GUESSED * tokens:
        raise SimlabError(
            f"{trace.source} does not show what the drafter would do at {cut.guessed / tokens:.0%} of its positions. "
            "Record it with a higher --keep-top, or record the smaller vocabulary itself with --draft-logits."
        )
    fields = {key: value for key, value in header.fields().items() if key not in _DROPPED_KEYS}
    fields |= {
        "drafter": f"{header.drafter or 'drafter'} with {len(cut.kept)} tokens",
        "drafter_is_label": True,
        "draft_vocabulary": len(cut.kept),
    }
    fields |= {"guessed_drafts": cut.guessed} if cut.guessed else {}
    return Trace.from_requests(fields, map(cut.request, trace.requests()), f"{trace.name}-{len(cut.kept)}")
