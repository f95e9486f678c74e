"""FailFast's baseline: the best static length of an autoregressive drafter, request by request."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from simlab.core.errors import SimlabError
from simlab.core.notes import Note
from simlab.hardware.profile import Profile
from simlab.policies import Static
from simlab.policies.traits import role_of
from simlab.simulation.options import Options
from simlab.simulation.pairing import fingerprints
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.running import score_trace
from simlab.simulation.sweeps.sweep import default_policies, differing_outputs, same_target
from simlab.simulation.sweeps.workers import workers
from simlab.traces import Trace
from simlab.traces.row_group import prompt_keys


class Rival(NamedTuple):
    """The best static length, with its times on each request of the trace that it is compared with."""

    policy: str
    plain_ms: np.ndarray
    total_ms: np.ndarray

    @property
    def speedups(self) -> np.ndarray:
        return self.plain_ms / self.total_ms

    @property
    def speedup(self) -> float:
        return float(self.plain_ms.sum() / self.total_ms.sum())


def _prompts(trace: Trace) -> pd.MultiIndex:
    """Return each request's prompt, and its rank by id among the requests that have that prompt."""
    parts = trace.outlines()
    table = pd.concat([pd.DataFrame({"id": part.ids, "key": prompt_keys(part)}) for part in parts], ignore_index=True)
    return pd.MultiIndex.from_arrays([table["key"], table.sort_values("id").groupby("key").cumcount().sort_index()])


def twins(trace: Trace, other: Trace) -> np.ndarray:
    """Return, for each request, the index of the other trace's request with the same prompt, or -1."""
    return _prompts(other).get_indexer(_prompts(trace))


def best_length(specs: list[str], plain_ms: np.ndarray, request_ms: np.ndarray, rows: np.ndarray) -> Rival:
    """Return the one static length that is fastest on these requests, from the times [lengths, requests]."""
    best = int(request_ms[:, rows].sum(1, dtype=float).argmin())
    return Rival(specs[best], plain_ms[rows].astype(float), request_ms[best, rows].astype(float))


def rival_of(trace: Trace, ar_trace: Trace, profile: Profile, options: Options) -> tuple[Rival, list[Note]]:
    """Return the best usual length of `ar_trace`'s recorded drafter on the prompts of `trace`, and the caveats."""
    if not Job(ar_trace.header, options).drafter.traits.is_draft_model:
        raise SimlabError(
            f"{ar_trace.source} is of kind '{ar_trace.header.kind}'. A win over AR needs a recording of a draft model."
        )
    if ((rows := twins(trace, ar_trace)) < 0).any():
        raise SimlabError(
            f"{ar_trace.source} lacks {(rows < 0).sum():,} of the {len(rows):,} prompts of {trace.source}. "
            "Record its drafter on the same outputs, with --completions."
        )
    if not same_target(trace, ar_trace):
        raise SimlabError(
            f"{ar_trace.source} is of the target {ar_trace.header.target}, and {trace.source} is of "
            f"{trace.header.target}, so their speedups cannot be divided. Record its drafter on the same outputs, "
            "with --completions."
        )
    lengths = [policy for policy in default_policies(ar_trace, options) if role_of(policy) == "static"]
    with workers() as pool:
        scores = score_trace(ar_trace, [Static(k=0), *lengths], [profile], options, pool, by_request=True)
    assert scores.request_ms is not None
    times = scores.request_ms[:, 0]
    notes = differing_outputs({side.source: fingerprints(side) for side in (ar_trace, trace)})
    if ar_trace.header.synthetic:
        text = f"{ar_trace.source} is synthetic, so the win over it is an estimate."
        notes.append(Note("synthetic-rival", text, ar_trace.source))
    return best_length([policy.spec for policy in lengths], times[0], times[1:], rows), notes
