"""The settings that enter a comparison, their scores on each request, and how evenly the policies were tuned."""

import math
from collections.abc import Collection, Container, Iterable
from typing import Literal, NamedTuple

import pandas as pd

from simlab.core.errors import SimlabError, Unanswerable, suggest
from simlab.core.notes import Note
from simlab.hardware.profile import Profile
from simlab.policies import BUILT_IN, Oracle, Setting, Static
from simlab.policies.builtin.heuristic import Heuristic
from simlab.policies.fields import value_text
from simlab.policies.grids import CAP_PARAMETERS, bare_name, each_given
from simlab.policies.specs import Policies, parse_grid, parse_policy
from simlab.policies.traits import role_of, traits
from simlab.simulation.options import Options
from simlab.simulation.sums import AT
from simlab.simulation.sweeps.folds import in_folds
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.results import parameter_column
from simlab.simulation.sweeps.running import Scores, score_trace
from simlab.simulation.sweeps.scoring import Watch
from simlab.simulation.sweeps.sweep import default_policies, depth_limit, usual_classes
from simlab.simulation.sweeps.workers import workers
from simlab.traces import Trace

# A manifest that simlab 0.1.0 wrote asks for its grids, which leave the caps alone. A bare name is then one setting.
Grids = Literal["usual", "0.1.0"]
_FIRST_GRIDS = {
    "static": "k=1..16",
    "confidence": "threshold=0.05..0.95..0.05",
    "heuristic": "start=1..8",
    "hf-adaptive": "threshold=0.2..0.8..0.2",
    "llamacpp": "p_min=0.1..0.9..0.1",
    "entropy": "threshold=0.2..4..0.2",
    "failfast": "threshold=0.1..0.7..0.1,step=2/5/10",
    "product": "threshold=0.05..0.8..0.05",
    "draft-verify": "threshold=0.1..0.9..0.1,max=8/16",
    "cost-aware": "power=0.5..1.2..0.1",
    "recorded": "",
}


class Entrants(NamedTuple):
    settings: list[Setting]  # Plain decoding comes first, and then every static length.
    needed: list[list[Setting]]  # The trace must answer one of each: a given setting, or a named policy's grid.
    usual: list[str]  # These families have their usual grid.
    screened_out: pd.DataFrame | None = None  # These further settings, as a sweep's rows, lost on a sample.


def _first_policies(trace: Trace, options: Options, names: Container[str]) -> list[Setting]:
    """Return the grids that a manifest of format 1 stands for, within the trace's depth."""
    job = Job(trace.header, options)
    job.check(Static(), trace.source)
    depth = depth_limit(job) or math.inf
    specs = [f"{cls.name}:{_FIRST_GRIDS[cls.name]}" for cls in usual_classes(job, names) if cls.name in _FIRST_GRIDS]

    def capped(setting: Setting) -> Setting:
        caps = {key: min(cap, depth) for key, cap in setting.values.items() if key in CAP_PARAMETERS}
        return type(setting)(**setting.values | caps)

    return parse_grid(map(capped, parse_grid(specs)))


def _asked_for(items: list[Policies], usual: list[Setting], grids: Grids) -> tuple[list[Setting], list[list[Setting]]]:
    """Return the settings whose values are given, and the usual grid of each policy that is only named."""
    given, named = [], []
    for item in items:
        name = bare_name(item) if grids == "usual" else None
        if grid := [setting for setting in usual if setting.name == name]:
            named.append(grid)
        else:
            given.append(item)
    return parse_grid(given) if given or not named else [], named


def entrants(trace: Trace, policies: Policies | None, options: Options, with_usual: bool, grids: Grids) -> Entrants:
    items, every = [] if policies is None else list(each_given(policies)), policies is None or with_usual
    wanted = {*BUILT_IN} if every else {Static.name, *filter(None, map(bare_name, items))}
    usual = (default_policies if grids == "usual" else _first_policies)(trace, options, wanted)
    given, named = ([], []) if policies is None else _asked_for(items, usual, grids)
    given = in_folds(given, trace, options, refit=True)
    always = [policy for policy in usual if every or role_of(policy) == "static"]
    names = [policy.name for policy in (*always, *(grid[0] for grid in named))]
    needed: list[list[Setting]] = [[Static(k=0)], *([policy] for policy in given), *named]
    return Entrants(parse_grid([Static(k=0), always, named, given]), needed, list(dict.fromkeys(names)))


def setting_named(name: str, entered: Collection[Setting], trace: Trace, options: Options) -> Setting:
    """Return the setting for --show-policy: one that entered, a family's first, or any built-in one."""
    name, family = name.strip(), name.partition(":")[0].strip()
    shown = next((setting for setting in entered if name in (setting.spec, setting.name)), None)
    if shown is None and family.lower() not in BUILT_IN:
        raise SimlabError(
            "--show-policy takes a policy of this report, a setting as its sweep.csv names it, or a built-in policy, "
            f"and '{name}' is none of them. {suggest(family, [*(setting.name for setting in entered), *BUILT_IN])}"
        )
    shown = shown or in_folds([parse_policy(name)], trace, options)[0]
    Job(trace.header, options).check(shown, trace.source)
    return shown


def score_entrants(
    trace: Trace, entered: Entrants, profile: Profile, options: Options, watch: Watch | None
) -> list[Scores]:
    """Return the scores of the settings, and then those of the oracle if the trace can answer it."""
    settings = entered.settings
    with workers() as pool:
        scores = score_trace(trace, settings, [profile], options, pool, by_request=True, skip=True, watch=watch)
        refused = {settings[row].spec: reason for row, reason in scores.refused.items()}
        for wanted in entered.needed:
            if all(policy.spec in refused for policy in wanted):
                raise Unanswerable(refused[wanted[0].spec])
        if any(role_of(policy) == "bound" for policy in settings):
            return [scores]
        chains = [role_of(policy) != "tree" for policy in settings]
        oracle = Oracle(max=max(1, int(scores.sums[chains, :, AT["longest_drafted"]].max())))
        bound = score_trace(trace, [oracle], [profile], options, pool, by_request=True, skip=True)
    return [scores, bound]


_FLAT = 1e-6  # A lead of less than this share of the speedup is rounding.


def _listed(names: Iterable[str]) -> str:
    *first, last = (f"'{name}'" for name in names)
    return f"{', '.join(first)} and {last}" if first else last


def edges_of(rows: pd.DataFrame, best: Setting) -> str:
    """Describe the parameters for which a value beyond those in the family's `rows` might be faster still.

    That is where the best value is the largest or the smallest tried, does better than every other, and is not the last
    that can be tried.
    """
    edges = []
    for name, value in best.values.items():
        field = best.parameters()[name]
        if not isinstance(value, int | float):
            continue
        speedups = rows.groupby(parameter_column(name))["speedup"].max()
        if len(speedups) < 2 or speedups.drop(value).max() >= speedups[value] * (1 - _FLAT):
            continue
        if speedups.index.max() == value < best._highest(name):
            edges.append(f"{name}={value_text(value)} is the largest tried")
        elif speedups.index.min() == value > (1 if name in CAP_PARAMETERS else field.low):
            edges.append(f"{name}={value_text(value)} is the smallest tried")
    return "; ".join(edges)


def tuning_caveats(table: pd.DataFrame) -> list[Note]:
    """Return notes on the policies that were tuned less than the static length. `table` is a sweep of one case."""
    column, notes = parameter_column("max"), []
    families = dict(list(table[table["role"].isin(["dynamic", "tree"])].groupby("family", sort=False)))
    single = [str(name) for name, rows in families.items() if len(rows) == 1]
    if single:
        text = f"{_listed(single)} ran at one setting, untuned, while the static length was tuned."
        notes.append(Note("untuned", text, step="Give a range of values, as in `threshold=0.1..0.9..0.1`."))
    # A user's policy with no `max` may have its cap under another name.
    caps = {str(name): rows[column].nunique() if column in rows else 0 for name, rows in families.items()}
    capless = [name for name, count in caps.items() if count == 1 or (not count and name == Heuristic.name)]
    if (capless := [name for name in capless if name not in single]) and table["role"].eq("static").sum() > 1:
        text = (
            f"The cap on a draft's length was not tuned for {_listed(capless)}, which can cost much where a longer "
            "draft is slower to verify."
        )
        notes.append(Note("caps-untuned", text, step="Add caps to the grid, as in `max=2/3/4/8/16`."))
    return notes


def namesake_caveats(settings: Collection[Setting]) -> list[Note]:
    """Return a note for each user's policy that has a built-in one's name, and so is tuned together with it."""
    built_in = {setting.name for setting in settings if traits(setting).built_in}
    shared = built_in & {setting.name for setting in settings if not traits(setting).built_in}
    text = "Your policy '{}' has the name of a built-in one, so the two count as one."
    return [Note("namesake", text.format(name), name, step="Give it its own `name`.") for name in sorted(shared)]
