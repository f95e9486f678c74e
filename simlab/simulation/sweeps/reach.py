"""What a speedup would take: a cheaper drafter, a more accurate one, or both."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from simlab.core.errors import SimlabError, public
from simlab.core.files import several
from simlab.core.metrics import SPEEDUPS
from simlab.core.notes import Note, announce, listening
from simlab.drafters.specs import drafter_for
from simlab.hardware.profile import ProfileLike, load_profile
from simlab.policies import Static
from simlab.policies.specs import Policies, parse_grid
from simlab.policies.traits import is_plain
from simlab.simulation.choice import Estimate
from simlab.simulation.named_devices import on_device
from simlab.simulation.sweeps.ranking import leaders_of
from simlab.simulation.sweeps.sweep import sweep
from simlab.traces import TraceLike, load_trace

_STEPS = (0, 1 / 32, 1 / 8, 1 / 4, 1 / 2, 1, 4, 64)  # A drafter's pass is priced at these multiples of the target's.
_ACCEPTANCES = (0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0)
_REFINEMENTS = 3  # Up to this many more acceptances are tried, each where the others put the goal.
_KEPT = ["policy", *SPEEDUPS, "tokens_per_round", "fidelity", "pricing"]


@dataclass
class Reach:
    """The result of `reach`. A figure, or an end of its range, is NaN where no value reaches the goal."""

    goal: float
    today: dict[str, Any]  # This is the best setting's row of a sweep, with the drafter's `draft_ms` and `acceptance`.
    draft_ms: Estimate  # At today's acceptance, a pass may take this long. The low end holds across the whole range.
    acceptance: Estimate  # At today's cost, this acceptance is needed. The high end holds across the whole range.
    frontier: pd.DataFrame  # Each acceptance has the `draft_ms` that it allows, and its best row at today's cost.
    notes: list[Note]

    def to_dict(self) -> dict[str, Any]:
        """Return what `simlab sweep --reach --json` prints."""
        needs = {"draft_ms": self.draft_ms, "acceptance": self.acceptance}
        ends = {name + end: at for name, need in needs.items() for end, at in zip(("", "_low", "_high"), need)}
        rows = self.frontier.to_dict("records")
        return {"reach": self.goal, **ends, "today": self.today, "rows": rows, "notes": self.notes}


def _last_reaching(places: np.ndarray, speedups: np.ndarray, goal: float) -> float:
    """Return the last place up to which the speedups reach the goal. Time is linear between two places."""
    if (falls := np.flatnonzero(speedups < goal * (1 - 1e-12))).size == 0:
        return float(places[-1])
    pair = slice(falls[0] - 1, falls[0] + 1)
    return float(np.interp(1 / goal, 1 / speedups[pair], places[pair])) if falls[0] else np.nan


def _dearest_ms(rows: pd.DataFrame, end: str, goal: float) -> float:
    """Return the dearest pass at which some setting reaches the goal, from a sweep over costs."""
    by_cost = rows.pivot_table(index="draft_ms", columns="policy", values=end)
    return float(np.fmax.reduce([_last_reaching(by_cost.index.to_numpy(), of, goal) for of in by_cost.to_numpy().T]))


@public
def reach(
    trace: TraceLike,
    speedup: float,
    policies: Policies | None = None,
    hardware: ProfileLike | None = None,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    **options: Any,
) -> Reach:
    """Find the drafter's cost, and the acceptance, at which the best of the policies gives this speedup.

    With no `policies`, it tries the fixed lengths up to 16, which every engine can run. `options` are those of `sweep`,
    each with one value. Acceptance is accepted over drafted at k=1, and figures at any but today's are estimated.
    """
    if not 1 <= speedup < np.inf:
        raise SimlabError(f"--reach is a speedup of 1 or more, but is {speedup}.")
    if options.pop("acceptance", None) is not None:
        raise SimlabError("--reach finds the acceptance. Leave out --acceptance.")
    trace, drafter = load_trace(trace), next(iter(several(options.get("drafter"))), None)
    profile = load_profile(on_device(hardware, trace.header), draft_ms=draft_ms, target_ms=target_ms)
    profile = profile.for_method(drafter_for(trace.header, drafter).method.name)
    if policies is None:
        policies, options["skip_unanswerable"] = f"static:{Static.grid}", True
    if not (settings := [one for one in parse_grid(policies) if not is_plain(one)]):
        raise SimlabError("--reach needs a policy that drafts.")

    def swept(settings: Policies, **changes: Any) -> pd.DataFrame:
        with listening(lambda note: None):  # Only today's notes are passed on, as the others repeat them.
            return sweep(trace, settings, profile, **options | changes)

    if len(first := swept(Static(k=1))) > 1:
        raise SimlabError("--reach takes one drafter, one batch size and one value of each cost.")
    now, own_ms, notes = float(first["acceptance_rate"].item()), profile.draft_ms or 0.0, list[Note]()
    costs = [step * profile.target_ms for step in _STEPS]

    def point(acceptance: float) -> dict[str, Any]:
        supposed = None if acceptance == now else acceptance
        at_cost, by_cost = (swept(settings, acceptance=supposed, draft_ms=given) for given in (None, costs))
        notes.extend(note for note in at_cost.attrs["notes"] if supposed is None or note.code == "acceptance-supposed")
        best = leaders_of(at_cost, ["contest"]).iloc[0][_KEPT].to_dict()
        allowed = {end.replace("speedup", "draft_ms"): _dearest_ms(by_cost, end, speedup) for end in SPEEDUPS}
        return {"acceptance": acceptance, **allowed, **best}

    def needed(end: str) -> float:
        falling = sorted(points.items(), reverse=True)
        return _last_reaching(np.array([at for at, _ in falling]), np.array([row[end] for _, row in falling]), speedup)

    points = {acceptance: point(acceptance) for acceptance in dict.fromkeys((now, *_ACCEPTANCES))}
    for _ in range(_REFINEMENTS):
        if not np.isnan(rough := round(needed("speedup"), 3)) and rough not in points:
            points[rough] = point(rough)
    today = points[now]
    return Reach(
        goal=speedup,
        today={key: today[key] for key in ("acceptance", *_KEPT)} | {"draft_ms": own_ms, "hardware": profile.name},
        draft_ms=Estimate(today["draft_ms"], today["draft_ms_low"], today["draft_ms_high"]),
        acceptance=Estimate(needed("speedup"), needed("speedup_high"), needed("speedup_low")),
        frontier=pd.DataFrame([points[acceptance] for acceptance in sorted(points)]),
        notes=announce(notes),
    )
