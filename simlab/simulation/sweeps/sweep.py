"""Sweeps of many policies, on several traces, under several profiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from importlib import import_module
from itertools import product
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from simlab.core.errors import SimlabError, Unanswerable, public
from simlab.core.files import several
from simlab.core.limits import MAX_GRID_COSTS, check_range
from simlab.core.notes import Note, announce
from simlab.drafters.base import Drafter
from simlab.drafters.specs import drafter_grid
from simlab.drafters.stack import parts_of
from simlab.hardware.profile import Hardware, same_model
from simlab.policies import BUILT_IN, Setting, Static
from simlab.policies.builtin.tree import usual_trees
from simlab.policies.grids import usual_caps, usual_grid
from simlab.policies.specs import Policies, parse_grid
from simlab.simulation.options import Options
from simlab.simulation.pairing import Traces, fingerprints, named_traces, side_of
from simlab.simulation.sweeps.job import Job, in_replay_order
from simlab.simulation.sweeps.planning import Numbers, SweepRun, drafter_name, named_at, numbers_in, priced_at, runs_of
from simlab.simulation.sweeps.ranking import IN_GROUP, leaders_of, with_ranks
from simlab.simulation.sweeps.results import CASE, caveats_of, drafter_column, fastest_rows, table_of
from simlab.simulation.sweeps.running import score_trace, sequential_speedups
from simlab.simulation.sweeps.workers import Workers, workers
from simlab.traces import Trace
from simlab.traces.trace import in_group, request_groups

if TYPE_CHECKING:
    import pandas as pd

_COSTS = ("draft_ms", "target_ms", "verify_token_ms", "overhead_ms")
_MOST_GROUPS = 40  # The speedups of this many groups are given, for the best setting of this many drafters.


def usual_classes(job: Job, names: Container[str] = BUILT_IN) -> list[type[Setting]]:
    """Return the built-in policies with these names that have a usual grid, and that the trace can answer."""
    classes = [cls for cls in BUILT_IN.values() if cls.name in names and (cls.grid or not cls.parameters())]
    return [cls for cls in classes if not job.refusal(usual_grid(cls, [1])[0])]


def depth_limit(job: Job) -> int | None:
    """Return the depth that a grid must keep to, or None if the trace has none or the budget ends every draft first."""
    depth = job.drafter.traits.depth
    return None if depth and depth >= (job.header.max_new_tokens or depth + 2) - 1 else depth


def default_policies(trace: Trace, options: Options, names: Container[str] = BUILT_IN) -> list[Setting]:
    """Return the usual grid of each built-in policy with one of these `names`, and then the trace's trees."""
    job = Job(trace.header, options)
    job.check(Static(k=1), trace.source)
    caps, shapes = usual_caps(depth_limit(job), job.drafter.traits.longest), job.drafter.traits.trees or ()
    trees = (tree for tree in usual_trees(shapes) if tree.name in names and not job.refusal(tree))
    return parse_grid([(usual_grid(cls, caps) for cls in usual_classes(job, names)), trees])


def same_target(trace: Trace, other: Trace) -> bool:
    """Say whether two traces may be of one target. Equal outputs show that they are, whatever its names."""
    return same_model(trace.header.target, other.header.target or "") or fingerprints(trace) == fingerprints(other)


def differing_outputs(checksums: dict[str, tuple[int, int]]) -> list[Note]:
    """Return a note for each trace that has an earlier one's prompts but not its outputs.

    `checksums` are the traces' `fingerprints` by name.
    """
    notes = []
    for name, (prompts, outputs) in checksums.items():
        first = next(other for other in checksums if checksums[other][0] == prompts)
        if checksums[first][1] != outputs:
            text = (
                f"'{first}' and '{name}' have the same prompts but their outputs differ, so they are not ranked "
                "against each other. For one target, record the second drafter with --completions."
            )
            notes.append(Note("outputs-differ", text, name, "void"))
    return notes


def _drafter_columns(drafter: Drafter) -> dict[str, Any]:
    """Return the columns that tell the drafters of a grid apart."""
    options = {drafter_column(key): value for key, value in drafter.options.items()}
    return {"drafter_family": "+".join(part.name for part in parts_of(drafter)), **options}


def _by_profile(run: SweepRun, contests: dict[tuple[Any, ...], int]) -> dict[str, list[Any]]:
    """Return the columns that have one value for each of a run's profiles. A new contest is added to `contests`."""
    machines, case = [one.pricing.machine for one in run.priced], run.options
    places = [(run.outputs, machine, case.batch_size, case.acceptance) for machine in machines]
    costs = {key: [one.costs[key] for one in run.priced] for key in run.priced[0].costs}
    return {**costs, "machine": machines, "contest": [contests.setdefault(one, len(contests) + 1) for one in places]}


def _add_group_speedups(table: pd.DataFrame, runs: dict[int, SweepRun], pool: Workers) -> None:
    """Give the best setting of each drafter that has rivals its speedup on each group. `runs` are by first row."""
    rows = leaders_of(table, ["contest", "drafter_name"]).sort_values("speedup", ascending=False)
    rows = rows[rows.duplicated("contest", keep=False)].groupby("contest").head(_MOST_GROUPS).sort_index()
    for first, leading in rows.groupby(lambda row: max(first for first in runs if first <= row)):
        run = runs[cast(int, first)]
        groups = np.array(request_groups(run.trace))
        if len(sizes := Counter(groups.tolist())) < 2:
            continue
        specs, largest = list(dict.fromkeys(leading["policy"])), dict(sizes.most_common(_MOST_GROUPS))
        known = {setting.spec: setting for setting in run.settings or ()}
        places = {one.pricing.profile.name: place for place, one in enumerate(run.priced)}
        profiles, leaders = [one.pricing.profile for one in run.priced], [known[spec] for spec in specs]
        timed = score_trace(run.trace, [Static(k=0), *leaders], profiles, run.options, pool, by_request=True).request_ms
        assert timed is not None
        for row, spec, place in zip(leading.index, leading["policy"], map(places.get, leading["hardware"])):
            for group in (group for group in sizes if group in largest):
                times_ms = timed[0, place], timed[1 + specs.index(spec), place]
                table.loc[row, IN_GROUP + group] = np.divide(*(ms[groups == group].sum(dtype=float) for ms in times_ms))


@public
def sweep(
    traces: Traces,
    policies: Policies | None = None,
    hardware: Hardware = None,
    *,
    draft_ms: Numbers = None,
    target_ms: Numbers = None,
    verify_token_ms: Numbers = None,
    overhead_ms: Numbers = None,
    acceptance: Numbers = None,
    group: str | Sequence[str] | None = None,
    batch_size: int | Sequence[int] = 1,
    drafter: Any = None,
    scheduler: str | None = None,
    skip_unanswerable: bool = False,
    progress: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Return a row for each trace, drafter, batch size, profile and setting. `attrs["notes"]` holds the caveats.

    A folder stands for the traces in it. Each trace is priced by the profiles that time its drafter, and `is_best`
    marks the fastest row of each `contest`, which is one target's outputs on one `machine` at one batch size.

    With no `policies`, it tries every built-in one that the trace can answer. `scheduler` is the address of a Dask
    scheduler. `drafter` may be a grid, such as "ngram-simple:n=2..6", or a list. `options` are the other fields of
    `simlab.Options`. `verify_token_ms` and `overhead_ms` replace the profiles' cost of each further verified token and
    of a round. Each cost, and `acceptance`, may be a list or a grid such as "1..6", and then has a column. `group`
    keeps only the requests of that group, or of a list of groups.
    """
    given = dict(zip(_COSTS, (draft_ms, target_ms, verify_token_ms, overhead_ms)))
    costs, rates = {name: numbers_in(name, given[name]) for name in given}, numbers_in("acceptance", acceptance)
    points = math.prod(map(len, (rates, *costs.values())))
    check_range("The number of combinations of costs and acceptances", points, 1, MAX_GRID_COSTS)
    choices = drafter_grid(drafter)
    axes = product(rates, choices, several(batch_size))
    cases = [Options(acceptance=rate, drafter=choice, batch_size=size, **options) for rate, choice, size in axes]
    settings = parse_grid(policies) if policies is not None else None
    named = {name: in_replay_order(in_group(one, group), cases[0]) for name, one in named_traces(traces).items()}
    checksums = {name: fingerprints(trace) if len(named) > 1 else (0, 0) for name, trace in named.items()}
    sides = {name: side_of(trace, checksums[name][1], choices) for name, trace in named.items()}
    priced, notes = priced_at(list(sides.values()), hardware, costs)
    runs = list(runs_of(sides, dict(zip(sides, priced)), cases, settings))
    if scheduler and any(run.name not in named for run in runs):
        raise SimlabError("A policy that picks among traces reads all their files as it runs. Leave out --scheduler.")
    parts, refusals, skip = list["pd.DataFrame"](), [], skip_unanswerable or settings is None
    contests: dict[tuple[Any, ...], int] = {}
    ran: dict[int, SweepRun] = {}  # These are by their first rows.
    is_shared, is_ar = list[bool](), list[bool]()
    # Importing pandas takes a good part of a sweep's time, so it is done while the workers replay.
    with workers(scheduler, meanwhile=partial(import_module, "pandas")) as pool:
        for run in runs:
            trace, case, profiles = run.trace, run.options, [one.pricing.profile for one in run.priced]
            chosen = run.settings or default_policies(trace, case)
            scores = score_trace(trace, chosen, profiles, case, pool, skip=skip, show_progress=progress)
            notes += caveats_of(scores)
            if not (count := len(chosen) - len(scores.refused)):
                refusals.append(scores.refused[0])
                continue
            supposed, used = {"acceptance": case.acceptance} if len(rates) > 1 else {}, scores.job.drafter
            more = _drafter_columns(used) if len(choices) > 1 else {}
            if scores.job.schedule.overlaps:
                more["sequential_speedup"] = sequential_speedups(trace, scores, profiles, pool).ravel()
            more |= supposed | {key: np.repeat(values, count) for key, values in _by_profile(run, contests).items()}
            more["drafter_name"] = drafter_name(run, used, runs)
            parts.append(table_of(scores, named_at(run.name, supposed)).assign(**more))
            ran[len(is_ar)] = run._replace(settings=scores.policies)
            is_shared += [bool(one.pricing.shared and used.cost.passes) for one in run.priced for _ in range(count)]
            is_ar += [used.traits.is_draft_model] * len(parts[-1])
        if not parts:
            raise Unanswerable(refusals[0])
        import pandas as pd

        table, compares = pd.concat(parts, ignore_index=True), len(named) > 1 or len(choices) > 1
        table = with_ranks(table, np.array(is_shared), np.array(is_ar), compares)
        if compares:
            _add_group_speedups(table, ran, pool)
    table.attrs["notes"] = announce(differing_outputs(checksums) + notes)
    return table


@public
def best(table: pd.DataFrame, by: str = "role") -> pd.DataFrame:
    """Return the fastest row of each "role" or each "family", for each trace, profile, batch size and drafter."""
    return fastest_rows(table, [*CASE, by])


@public
def break_even(table: pd.DataFrame) -> pd.DataFrame:
    """Return the batch size at which speculation stops paying, for each trace, profile and drafter.

    `stops_paying_at` is the least size of the sweep from which on no setting beats plain decoding. It is NaN where
    speculation still pays at the largest.
    """
    import pandas as pd

    fastest = table[table["role"] != "bound"].groupby(CASE)["speedup"].max()
    rows = []
    for (trace, hardware, drafter), speedups in fastest.groupby(level=["trace", "hardware", "drafter"]):
        sizes = speedups.index.get_level_values("batch_size")
        last_paying = max(sizes[speedups > 1], default=0)
        rows.append((trace, hardware, min(sizes[sizes > last_paying], default=float("nan")), drafter))
    return pd.DataFrame(rows, columns=["trace", "hardware", "stops_paying_at", "drafter"])
