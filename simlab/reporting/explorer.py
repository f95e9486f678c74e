"""The data of the page's what-if explorer: which profiles, groups, batch sizes and settings it offers.

It offers the 12 largest groups, and up to four timed batch sizes beside 1 and the report's. Of the bundled profiles it
offers those of the trace's target, as another model's times predict nothing; a full report offers them all. It leaves
out the policies that read costs, as their rounds change with those. For a group or another batch size it may try only
some settings, which include every fixed length and each policy's best.
"""

import base64
import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from simlab.hardware.profile import Profile, bundled_profiles, same_model
from simlab.policies import Setting
from simlab.policies.fitting import folds_of
from simlab.policies.specs import parse_grid
from simlab.policies.traits import role_of, traits
from simlab.reporting.cases import Case
from simlab.reporting.repricing import Repricer, point_of, unbeaten
from simlab.reporting.summaries import MOST_SETTINGS
from simlab.simulation.replaying.imputation import DRAWS
from simlab.simulation.replaying.replayer import can_compile
from simlab.simulation.sums import FIDELITIES
from simlab.simulation.sweeps.caveats import pricing_caveats
from simlab.simulation.sweeps.job import Job

_AS_IN_THE_PAGE = {
    "policy": "spec", "family": "name", "speedup_low": "low", "speedup_high": "high",
    "tokens_per_round": "tokensPerRound",
}  # fmt: skip
_NO_ROWS = np.zeros(0, int)
_MOST_BATCH_SIZES = 4  # These are offered beside 1 and the report's.
_UNMEASURED_BATCH_SIZES = (8, 32)  # These are offered where a profile has timed none.
_SHORTLIST = 48  # A group gets this many settings at a batch size that is not the report's.
# Work is counted in tokens replayed. The groups together may take this much, and so may the further batch sizes,
# even if every setting has to be replayed again for each of them.
_WORK = 800_000_000
_CALL_WORK = 100_000  # One replay costs this much, however short the trace.
_BATCH_WORK = 3  # A batch takes this many times the work, as its rounds are counted before they are priced.
_INTERPRETED_WORK = 100  # Python takes this many times the work of compiled code.


class View(NamedTuple):
    """What the reader has picked, as places in the explorer's lists of profiles and groups."""

    profile: int
    group: int
    batch_size: int


def _thinned(rows: np.ndarray, most: int, always: np.ndarray, likely: np.ndarray) -> np.ndarray:
    """Keep the rows that `always` marks, and then others up to `most` in all, the `likely` ones first."""
    ranks = np.where(always[rows], 0, 2 - np.isin(rows, likely))
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), ranks))
    return rows[np.sort(order[: max(most, int((ranks == 0).sum()))])]


class _Explorer:
    """Gathers the views of cases that differ only in their profiles. A row is a place in `settings`."""

    def __init__(self, cases: list[Case], full: bool) -> None:
        self.comparison, self.given = cases[0].comparison, cases[0].given
        self.options = self.comparison.options
        self.job = Job(self.given.header, self.options)
        self.reported = [case.comparison.profile for case in cases]
        self.profiles = self.reported + [
            profile
            for profile in bundled_profiles()
            if profile not in self.reported
            and (full or (self.given.header.target and same_model(self.given.header.target, profile.target)))
            and (profile.draft_ms or not self.job.drafter.cost.passes)
            and (profile.verify_context_ms or not self.options.context)
        ]
        ran = [self.comparison.policies[spec] for spec in self.comparison.sweep["policy"]]
        ran = [setting for setting in ran if role_of(setting) in ("static", "dynamic", "tree")]
        self.reads_costs = list(dict.fromkeys(setting.name for setting in ran if traits(setting).asks_costs))
        best = {spec for case in cases for spec in case.comparison.methods["policy"]}
        ran = [setting for setting in ran if not traits(setting).asks_costs]
        always = np.array([role_of(setting) == "static" or setting.spec in best for setting in ran])
        rows = _thinned(np.arange(len(ran)), MOST_SETTINGS, always, _NO_ROWS)
        self.settings, self.always = [ran[row] for row in rows], always[rows]
        self.families = np.array(
            ["" if role_of(setting) == "static" else setting.name for setting in self.settings], object
        )
        recorded = self.comparison.sweep.set_index("policy").loc[[setting.spec for setting in self.settings]]
        ends = recorded[["fidelity_low", "fidelity_high"] * 2].to_numpy()
        self.fidelity_shares = ends / recorded[["speedup"]].to_numpy()  # These widen the ranges of the prices.
        self.repricer = Repricer(cases[0], self.settings, self.profiles)
        self.notes: dict[str, int] = {}  # Views name a caveat by its place here.
        self.shown: set[int] = set()  # Some view holds each of these settings.
        self.views: dict[View, dict[str, Any]] = {}

    def batch_sizes(self) -> list[int]:
        timed = sorted({size for profile in self.reported for size in profile.batch}) or _UNMEASURED_BATCH_SIZES
        places = np.linspace(0, len(timed) - 1, _MOST_BATCH_SIZES).round().astype(int)
        others = [timed[place] for place in places] if self.job.schedule.in_engines and self.options.can_batch else []
        others = others if any(profile.prices_batches for profile in self.reported) else []
        return sorted({1, self.options.batch_size, *others})

    def affordable(self, rows: np.ndarray, likely: np.ndarray, sizes: list[int], parts: int) -> np.ndarray:
        """Keep as many settings as there is time to replay at these batch sizes, on a trace in so many parts."""
        tokens, drafter = int(self.comparison.sweep["tokens"].iloc[0]), self.job.drafter
        slow = [not can_compile(self.settings[row], drafter, self.options) for row in rows]
        walks = sum(_BATCH_WORK if size > 1 else 1 for size in sizes)
        work = walks * tokens * np.where(slow, _INTERPRETED_WORK, 1).mean() + len(sizes) * parts * _CALL_WORK
        work *= DRAWS if drafter.traits.is_log else 1
        return _thinned(rows, int(_WORK / work), self.always, likely)

    def _notes(self, profile: Profile, size: int, settings: list[Setting], longest: int) -> list[int]:
        """Return the places of the view's notes."""
        job = Job(self.given.header, replace(self.options, batch_size=size), [profile], self.comparison.trace)
        return [self.notes.setdefault(note, len(self.notes)) for note in pricing_caveats(job, settings, 0, longest)]

    def add(self, group: int, size: int, rows: np.ndarray) -> np.ndarray:
        """Add each profile's view of one group at this batch size. Return the settings that may win in one."""
        places = [
            place
            for place, profile in enumerate(self.profiles)
            if place < len(self.reported)
            or size == self.options.batch_size
            or (not group and size in (1, *profile.batch))
            if size == 1 or profile.prices_batches
        ]
        if not places:
            return _NO_ROWS
        rows, priced, formulas = self.repricer.formulas(rows, places, group, size)
        families, winning = pd.Series(rows).groupby(self.families[rows], sort=False).indices, set()
        if "" not in families:
            return _NO_ROWS
        columns = np.column_stack([rows, pd.Index(FIDELITIES).get_indexer(priced.fidelity), priced.tokens_per_round])
        settings = [self.settings[row] for row in rows]
        for place, formula in zip(places, formulas):
            if not formula.holds[families[""]].all():
                continue
            held = {name: members[formula.holds[members]] for name, members in families.items()}
            kept = np.concatenate([at[unbeaten(formula.factors[at])] if name else at for name, at in held.items()])
            used = np.flatnonzero(formula.factors[kept].any(0))
            shares = formula.shares[kept] * self.fidelity_shares[rows[kept]]
            table = np.column_stack([columns[kept], shares, formula.factors[kept][:, used]]).astype("<f4")
            self.views[View(place, group, size)] = {
                "plain": formula.plain.astype(np.float32).tolist(),
                "terms": used.tolist(),
                "rows": base64.b64encode(table.tobytes()).decode(),
                "tried": int(formula.holds.sum()),
                "notes": self._notes(self.profiles[place], size, settings, int(priced.longest_drafted.max())),
            }
            winning.update(rows[kept].tolist())
        self.shown |= winning
        return np.array(sorted(winning), int)

    def within(self, budget_bytes: int) -> dict[str, Any]:
        """Return the views that fit. Those of bundled profiles are dropped first, then batches, then groups."""
        report_size, count = self.options.batch_size, len(self.reported)
        stages = (
            lambda view: True,
            lambda view: view.profile < count or (not view.group and view.batch_size == report_size),
            lambda view: view.profile < count,
            lambda view: view.profile < count and view.batch_size == report_size,
            lambda view: view.profile < count and view.batch_size == report_size and not view.group,
        )
        for keeps in stages:
            views = {",".join(map(str, view)): data for view, data in self.views.items() if keeps(view)}
            if len(json.dumps(views)) <= budget_bytes:
                break
        return views


def _as_reported(case: Case, notes: dict[str, int]) -> dict[str, Any]:
    """Return the case's winner, its best dynamic policy and tree on all the prompts, and the notes that it shows."""
    comparison = case.comparison
    ranked = comparison.methods.sort_values(["is_best", "speedup"], ascending=False, kind="stable")
    specs = ranked[ranked["role"].isin(["dynamic", "tree"])].drop_duplicates("role")["policy"]
    rows = comparison.sweep[comparison.sweep["policy"].isin(specs)].rename(columns=_AS_IN_THE_PAGE)
    return {
        "winner": comparison.best,
        "chosen": rows[[*_AS_IN_THE_PAGE.values(), "role", "speedup", "fidelity"]].to_dict("records"),
        "said": [place for note, place in notes.items() if note in case.voiding],
    }


def explorer_data(
    cases: list[Case], policies: list[Any], first_number: int, budget_bytes: int, full: bool = False
) -> dict[str, Any] | None:
    """Return the explorer's data for the cases of one trace, whose `policies` are as the user gave them.

    There is none under a schedule whose time is not a sum of costs.
    """
    options, given = cases[0].comparison.options, cases[0].given
    if Job(given.header, options).schedule.overlaps:
        return None
    explorer, groups = _Explorer(cases, full), cases[0].summaries.groups
    sizes, report_size, every = explorer.batch_sizes(), options.batch_size, np.arange(len(explorer.settings))
    others, winning = (
        [size for size in sizes if size != report_size],
        {report_size: explorer.add(0, report_size, every)},
    )
    if any(View(place, 0, report_size) not in explorer.views for place in range(len(cases))):
        return None
    for size in others:
        winning[size] = explorer.add(0, size, explorer.affordable(every, winning[report_size], others, 1))
    # A sweep of one group would fit such a policy again, to that group alone.
    unfitted = np.flatnonzero([not folds_of(setting) for setting in explorer.settings])
    chosen = explorer.affordable(unfitted, winning[report_size], [report_size], len(groups))
    for group in range(1, len(groups) + 1):
        explorer.add(group, report_size, chosen)
        for size in others:
            explorer.add(group, size, _thinned(chosen, _SHORTLIST, explorer.always, winning[size]))
    objects = [setting for item in policies if not isinstance(item, str) for setting in parse_grid(item)]
    labels = [
        [setting.spec, setting.name, role_of(setting)] if row in explorer.shown else 0
        for row, setting in enumerate(explorer.settings)
    ]
    return {
        "settings": labels,
        "profiles": [
            {
                "name": profile.name,
                "case": first_number + place if place < len(cases) else None,
                "costs": point_of(profile)._asdict(),
                "timed": [profile.smallest_batch, *profile.batch],
                "estimated": profile.basis == "estimated",
                **(_as_reported(cases[place], explorer.notes) if place < len(cases) else {}),
            }
            for place, profile in enumerate(explorer.profiles)
        ],
        "groups": [
            {"name": None, "requests": len(given)},
            *({"name": name, "requests": count} for name, count in groups.items()),
        ],
        "batch_sizes": sizes,
        "batch_size": options.batch_size,
        "pays_drafter": explorer.job.drafter.cost.passes,
        "reads_costs": explorer.reads_costs,
        "fitted": list(dict.fromkeys(setting.name for setting in explorer.settings if folds_of(setting))),
        "without_file": list(dict.fromkeys(setting.name for setting in objects if not traits(setting).built_in)),
        "notes": list(explorer.notes),
        "views": explorer.within(budget_bytes - len(json.dumps(labels))),
    }
