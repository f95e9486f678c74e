"""Replayed settings as a server shows them when it is timed, for `tune` and the demo to set beside its timings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from simlab.core.metrics import measure
from simlab.hardware.profile import Profile
from simlab.policies.specs import parse_grid
from simlab.simulation.counts import Steps
from simlab.simulation.options import Options
from simlab.simulation.sums import AT
from simlab.simulation.sweeps.results import table_of
from simlab.simulation.sweeps.running import score_trace
from simlab.simulation.sweeps.workers import workers
from simlab.traces import Trace

if TYPE_CHECKING:
    import pandas as pd


def as_server_times(
    trace: Trace,
    profile: Profile,
    drafters: Sequence[str],
    policies: Sequence[str],
    engine: str = "llamacpp",
    batch_size: int = 1,
) -> pd.DataFrame:
    """Return a row for each drafter and policy, with speedups as a server's streams show them.

    Those leave out each request's first token, which comes with the prompt. They include its waits for the prefills of
    the other requests in its batch.
    """
    import pandas as pd

    parts, settings, first_step = [], parse_grid(policies), Steps([0], 0, profile.context_tokens)
    with workers() as pool:
        for spec in drafters:
            options = Options(drafter=spec, engine=engine, batch_size=batch_size)
            scores = score_trace(trace, settings, [profile], options, pool)
            rows = table_of(scores, trace.name).assign(drafter=spec)
            first = scores.job.prices(settings[0]).step_times(first_step)
            plain_prefill_ms, others = scores.sums[:, 0, AT["plain_prefill_ms"]], 1 - 1 / batch_size
            plain_ms = rows["baseline_ms"] - rows["requests"] * first.verify_ms.item() + others * plain_prefill_ms
            verify_ms, drafter_ms = first.verify_ms.item(), first.drafter_ms.item()
            if batch_size > 1:  # The first token's round was priced in a step whose other members draft.
                drafter_ms = rows["drafter_ms"] / rows["rounds"]
                verify_ms = verify_ms if options.is_ragged else rows["verify_ms"] / rows["rounds"]
            total_ms = rows["total_ms"] - rows["requests"] * (verify_ms + drafter_ms)
            rows["prefill_ratio"] = rows["prefill_ms"] / plain_prefill_ms
            shares = {"low_share": rows["speedup_low"] / rows["speedup"], "round_steps": measure("round_steps", rows)}
            parts.append(rows.assign(speedup=plain_ms / (total_ms + others * rows["prefill_ms"]), **shares))
    return pd.concat(parts, ignore_index=True)


def draft_length(settings: str) -> int:
    """Return the draft length in flags for vLLM, SGLang or mlx-lm, or 0 if they have none."""
    found = re.search(r'(num_speculative_tokens":|--(speculative-)?num-draft-tokens) (\d+)', settings)
    return int(found[3]) - bool(found[2]) if found else 0  # SGLang counts the token before the draft too.


def flags_label(kind: str, settings: str) -> str:
    """Return a timed setting's name: its kind, and those of the draft model's flags that are not 0."""
    values = re.findall(r"--spec-draft-(n-max|n-min|p-min) ([\d.]+)", settings) or [("k", draft_length(settings))]
    return ", ".join([kind, *(f"{name} {value}" for name, value in values if float(value))])
