"""Forecasts the speedup of every setting that one case's runs bear on."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from simlab.advice.closed_form import conditions_of, profile_pricing
from simlab.advice.curve import Curve, Table, joined
from simlab.advice.fitting import Priors
from simlab.advice.sorting import RunGroup
from simlab.core.metrics import SPEEDUPS
from simlab.drafters.methods import drafts_of, known_method, may_skip_steps
from simlab.engines.base import ENGINES
from simlab.engines.run import Run
from simlab.hardware.profile import Profile
from simlab.simulation.choice import Candidate, Choice, choose

_FEW_TOKENS = 30  # Fewer drafted tokens than this may all be right by luck.
_MEASURED_WITHIN = 0.01  # A length that ran is kept if it comes this close to the best estimate.
_MOST_REGRET = 0.1  # At its low end, an estimated length may lose this share to the surest one.
_USUAL_BLOCK = 15  # A block of 16 holds this many drafted tokens.
_TREE_REACH = 2  # A tree's depth is advised only within this many steps of a run's.
_FIGURES, _FLAGS = ("tokens_per_round", "round_ms", *SPEEDUPS, "plain_steps"), ("measured", "advisable")


class Variant(NamedTuple):
    """All of a run's settings but its draft length."""

    method: str | None
    stacked: tuple[str, ...]
    p_min: float | None  # It is None where drafts were cut short at a p-min that is not known.
    tree: tuple[int, int] | None  # These are the top-k and the tokens verified.
    drafter: str | None = None  # This names the model, where the runs of one method have several.

    @property
    def label(self) -> str:
        """The variant in words. It is empty for a chain of fixed length from a drafter that is not named."""
        cutoff = "your p-min" if self.p_min is None else f"p-min {self.p_min:g}" if self.p_min else ""
        tree = self.tree and f"top-k {self.tree[0]}, {self.tree[1]} tokens"
        return ", ".join(filter(None, ("+".join((*self.stacked, self.method or "")), self.drafter, cutoff, tree)))


def priors_for(method: str | None, engine: str | None) -> Priors:
    engine = engine or (known.usual_engine if (known := known_method(method)) else None)
    return Priors(drafts_of(method), ENGINES[engine].cost_curve if engine else None)


def all_accepted(run: Run) -> bool:
    return run.accepted == run.drafted >= _FEW_TOKENS


def length_is_known(run: Run) -> bool:
    """Return whether the run shows both the length that it was set to and the length that it drafted."""
    if "k" in run.assumed or "length" in run.assumed or ("rounds" in run.assumed and not run.stated_k):
        return False
    return run.is_static or bool(run.stated_k or run.position_rates) or may_skip_steps(run.method)


def hides_steps(run: Run) -> bool:
    """Return whether the run's drafter leaves steps with no draft, and nothing counts those."""
    return may_skip_steps(run.method) and bool({"count", "steps"} & {*run.assumed})


class Forecast:
    """One case's predictions, in a `table` with a row for each variant and length.

    `main` is the variant that stands for the case: the best of those with a fixed length, if there is one. A variant of
    which only speeds are known has no curve.
    """

    def __init__(
        self, case: RunGroup, lengths: np.ndarray, engine: str, plain_ms: float | None, profile: Profile | None
    ) -> None:
        self.case, self.plain_ms, self.profile = case, plain_ms, profile
        self.conditions = conditions_of(case.runs, case.concurrency)._replace(engine=engine or None)
        counted = [run for run in case.runs if "tokens" not in run.assumed]
        known = [run for run in counted if length_is_known(run)]
        self.rough = bool(counted) and not known
        groups: dict[Variant, list[Run]] = {}
        for run in known or counted:
            variant = self.variant_of(run)
            groups.setdefault(variant._replace(p_min=run.p_min or 0) if self.rough else variant, []).append(run)
        groups = {variant: runs for variant, runs in groups.items() if variant.p_min is not None} or groups

        self.curves: dict[Variant, Curve] = {}
        for variant, runs in sorted(groups.items(), key=lambda item: item[0].p_min or 0):
            priors = priors_for(variant.method, engine)
            pricing = profile_pricing(profile, self.conditions, variant.method) if profile else None
            cut_short = not self.rough and not all(run.is_static for run in runs)
            self.curves[variant] = Curve(
                runs, lengths, priors, plain_ms, pricing, cut_short=cut_short, rough=self.rough
            )
        tables = {variant: self._rows(variant) for variant in self.curves}
        for (variant, k), speedup in self._speeds_alone().items():
            rows = tables.setdefault(variant, _no_figures(variant, lengths))
            _put_measured(rows, k, speedup, plain_ms)
        self.table = joined(list(tables.values()))
        self.main = self._main(list(self.curves or tables))

    def variant_of(self, run: Run) -> Variant:
        cut = not run.is_static and length_is_known(run) and not may_skip_steps(run.method)
        stacked = tuple(other.method for other in run.stacked if other.method)
        tree = run.tree and (run.tree.topk, run.tree.tokens)
        rivals = {other.drafter_model for other in self.case.runs if other.method == run.method} - {None}
        p_min = run.p_min or (None if cut and run.p_min is None else 0)
        return Variant(run.method, stacked, p_min, tree, run.drafter_model if len(rivals) > 1 else None)

    def _main(self, variants: list[Variant]) -> Variant:
        timed = [variant for variant in variants if has_speedups(of_variant(self.table, variant))]
        fixed = [variant for variant in timed if not variant.p_min] or timed or variants
        best = best_row(joined([of_variant(self.table, variant) for variant in fixed])) if len(fixed) > 1 else None
        return fixed[0] if best is None else best["variant"]

    def _rows(self, variant: Variant) -> Table:
        curve = self.curves[variant]
        rows = with_variant(curve.table(), variant)
        suspect = any(all_accepted(run) or hides_steps(run) or "setting" in run.assumed for run in curve.runs)
        suspect |= curve.outran_baseline
        advisable = np.isin(rows["k"], [run.k for run in curve.runs]) if suspect else np.full(len(curve.lengths), True)
        if curve.rough and (curve.priors.drafts == "copy" or any(run.drafted < run.rounds for run in curve.runs)):
            advisable &= False  # Most steps had no draft, and nothing says how long the other drafts were.
        if curve.priors.drafts == "block":
            advisable &= rows["k"] <= max(_USUAL_BLOCK, *(run.k for run in curve.runs))
        # No published sweep checks the curve of a tree or of a copying drafter, so advice keeps closer to their runs.
        if variant.tree:
            advisable &= np.abs(curve.lengths[:, None] - [run.k for run in curve.runs]).min(1) <= _TREE_REACH
        if curve.priors.drafts == "copy":
            cautious = np.array([candidate.cautious for candidate in _candidates(rows)])
            advisable &= rows["measured"] | ~(cautious <= rows["speedup"][rows["measured"]].max(initial=-np.inf))
        return rows | {"advisable": advisable}

    def _speeds_alone(self) -> dict[tuple[Variant, int], float]:
        """Return the speedup of each setting whose runs no curve could time. It is NaN where there is no baseline."""
        speedups: dict[tuple[Variant, int], list[float]] = {}
        for run in self.case.runs:
            if run.speedup or "tokens" in run.assumed or ("length" in run.assumed and self.plain_ms):
                speedup = run.speedup or (self.plain_ms or np.nan) / (run.token_ms or np.nan)
                speedups.setdefault((self.variant_of(run), run.k), []).append(np.nan if self.profile else speedup)
        return {key: float(np.mean(repeats)) for key, repeats in speedups.items()}


def with_variant(table: Table, variant: Variant) -> Table:
    return table | {"variant": np.fromiter([variant] * len(table["k"]), object)}


def _no_figures(variant: Variant, lengths: np.ndarray) -> Table:
    figures = {name: np.full(len(lengths), np.nan) for name in _FIGURES}
    flags = {name: np.full(len(lengths), False) for name in _FLAGS}
    return with_variant({"k": lengths} | figures | flags, variant)


def _put_measured(rows: Table, k: int, speedup: float, plain_ms: float | None) -> None:
    """Set a length's speedup to what was measured, unless its curve already passes through a run there."""
    at = k - 1
    if np.isnan(speedup) or (rows["measured"][at] and not np.isnan(rows["speedup"][at])):
        return
    plain_steps = rows["tokens_per_round"][at] / speedup
    figures = dict.fromkeys(SPEEDUPS, speedup) | {"plain_steps": plain_steps}
    for name, value in (
        figures | {"round_ms": plain_steps * (plain_ms or np.nan)} | dict.fromkeys(_FLAGS, True)
    ).items():
        rows[name][at] = value


def has_speedups(table: Table) -> bool:
    return not np.isnan(table["speedup"]).all()


def row_of(table: Table, index: int) -> dict[str, Any]:
    return {name: values[index] for name, values in table.items()}


def of_variant(table: Table, variant: Variant) -> Table:
    is_own = np.array([other == variant for other in table["variant"]])
    return {name: values[is_own] for name, values in table.items()}


def _candidates(rows: Table) -> list[Candidate]:
    columns = (rows[name].tolist() for name in (*SPEEDUPS, "measured"))
    return [
        Candidate(index, speedup, measured=True) if measured else Candidate(index, speedup, low, high)
        for index, (speedup, low, high, measured) in enumerate(zip(*columns))
    ]


def choose_row(table: Table) -> Choice | None:
    """Choose among the rows that may be advised. A candidate's key is its row. It is None if no row has a speedup."""
    is_open = table["advisable"] & ~np.isnan(table["speedup"])
    candidates = [one for one in _candidates(table) if is_open[one.key]]
    return choose(candidates, measured_within=_MEASURED_WITHIN, most_regret=_MOST_REGRET) if candidates else None


def best_row(table: Table) -> dict[str, Any] | None:
    """Return the setting to run, or None if none is sure to beat plain decoding."""
    choice = choose_row(table)
    return row_of(table, choice.best.key) if choice and choice.pays else None


def across_cases(tables: list[Table]) -> Table:
    """Return the settings that every case has a row for, each with its geometric mean over the cases.

    A figure that some case lacks is missing, as a mean over the others would mislead.
    """
    rows, places = joined(tables), defaultdict(list)
    for place, setting in enumerate(zip(rows["variant"], rows["k"].tolist())):
        places[setting].append(place)
    shared = np.array([own for own in places.values() if len(own) == len(tables)], int).reshape(-1, len(tables))
    means = {name: values[shared[:, 0]] for name, values in rows.items()}
    means |= {name: np.exp(np.log(rows[name][shared]).mean(1)) for name in _FIGURES}
    return means | {name: rows[name][shared].all(1) for name in _FLAGS}
