"""A table with one row for each drafted token: what a policy could see of the token, and whether it was accepted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from simlab.core.compiling import njit
from simlab.core.errors import Unanswerable, public
from simlab.drafters.table import FIRST, KNOWN, SECOND, SPLIT, token_index
from simlab.drafters.trees import drafter_under
from simlab.hardware.profile import Profile, ProfileLike, optional_profile
from simlab.policies import Setting, Static
from simlab.policies.fitting import needs_fit
from simlab.policies.specs import PolicyLike, parse_policy
from simlab.policies.traits import observed, traits
from simlab.simulation.counts import ACCEPTED, DEPTH, START
from simlab.simulation.named_devices import on_device
from simlab.simulation.options import Options
from simlab.simulation.sweeps.job import Job, unpriced_job
from simlab.simulation.sweeps.scoring import Scorer, scorers
from simlab.traces import Trace, TraceLike, load_trace
from simlab.traces.row_group import offsets_of, prompt_keys

if TYPE_CHECKING:
    import pandas as pd

_USUAL_LENGTH = 16


@njit(cache=True, nogil=True, interprets=True)
def _places(entries: np.ndarray, positions: np.ndarray, indices: np.ndarray) -> np.ndarray:
    places = np.empty(len(positions), np.int64)
    for row, at in enumerate(positions):
        places[row] = token_index(entries[at, FIRST], entries[at, SPLIT], entries[at, SECOND], indices[row])
    return places


def _rows(scorer: Scorer, setting: Setting) -> pd.DataFrame:
    import pandas as pd

    rounds, replayer, row_group = scorer.rounds(setting), scorer.replayers(setting)[0], scorer.row_group
    table, log, requests = replayer.table, rounds.log, rounds.requests
    positions = table.offsets[requests] + log[:, START]
    sizes = np.minimum(log[:, DEPTH], table.entries[positions, KNOWN])
    round_of = np.repeat(np.arange(len(log)), sizes)
    indices = np.arange(len(round_of)) - offsets_of(sizes)[round_of]
    places, request_of = _places(table.entries, positions[round_of], indices), requests[round_of]
    columns: dict[str, Any] = {
        "id": np.array(row_group.ids, object)[request_of],
        "group": np.array(row_group.groups, object)[request_of],
        "prompt_key": prompt_keys(row_group)[request_of],
        "start": log[round_of, START],
        "context": rounds.contexts[round_of],
        "length": indices + 1,
        "token": table.tokens[places],
    }
    outcomes = {"accepted": indices < log[round_of, ACCEPTED], "judged": indices <= log[round_of, ACCEPTED]}
    for name, width in scorer.job.drafter.signals.items():
        try:
            rows = positions[round_of] if name in scorer.job.drafter.draft_signals else places
            values = replayer.signal(name)[0].reshape(-1, max(width, 1))[rows]
        except Unanswerable:  # Some of the requests lack the signal.
            values = np.full((len(places), max(width, 1)), np.nan)
        label = f"signal_{name}" if name in (*columns, *outcomes, "target_token", "text", "target_text") else name
        columns |= {f"{label}_{item}" if width else label: column for item, column in enumerate(values.T)}
    # The target's token is known only where the draft had followed the output so far.
    ends, at = table.offsets[request_of + 1], positions[round_of] + indices
    targets = pd.array(table.output[np.minimum(at, ends - 1)], "Int64")
    targets[~outcomes["judged"] | (at >= ends)] = pd.NA
    return pd.DataFrame(columns | outcomes | {"target_token": targets})


def token_table(trace: Trace, given: Setting | None, profile: Profile | None, options: Options) -> pd.DataFrame:
    import pandas as pd

    def table(setting: Setting) -> pd.DataFrame:
        job = unpriced_job(trace, setting, profile, options)
        if not job.lists_tokens:
            raise Unanswerable(
                f"{trace.source} lacks this drafter's tokens from each position, so they cannot be listed."
            )
        if traits(setting).reuses or needs_fit(setting) or not drafter_under(job.drafter, setting).traits.has_tokens:
            raise Unanswerable(f"The tokens of '{setting.spec}' cannot be listed. Choose a policy such as static:k=8.")
        job.prepare(trace, [setting])
        row_groups = trace.row_groups([*job.columns_for([setting], job.drafter.signals), "group"])
        return pd.concat([_rows(scorer, setting) for scorer in scorers(job, row_groups)], ignore_index=True)

    depth = Job(trace.header, options).drafter.traits.depth
    return observed(given or Static(k=min(depth or _USUAL_LENGTH, _USUAL_LENGTH)), table)


@public
def drafted_tokens(
    trace: TraceLike,
    policy: PolicyLike | None = None,
    hardware: ProfileLike | None = None,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    drafter: Any = None,
    seed: int = Options.seed,
) -> pd.DataFrame:
    """Return a row for each drafted token that is verified, in order. The default policy drafts 16 at a time.

    The columns are `id`, `group` and `prompt_key` of the request; `start`, `context`, `length`, `token` and each
    signal, as a policy sees them; `accepted`; and `judged`, which says that the draft's earlier tokens were accepted.
    A judged token has the target's own as `target_token`. `text` and `target_text` spell both, if the trace can.
    """
    setting, trace = None if policy is None else parse_policy(policy), load_trace(trace)
    profile = optional_profile(on_device(hardware, trace.header), draft_ms, target_ms)
    table, texts = token_table(trace, setting, profile, Options(drafter=drafter, seed=seed)), trace.header.token_text
    spelt = {"text": table["token"].map(texts), "target_text": table["target_token"].astype(float).map(texts)}
    return table.assign(**{name: column.astype("string") for name, column in spelt.items()})
