"""Speedups by length, by nodes, by case, under load and at other costs, and where the time goes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from simlab.drafters.methods import Cost
from simlab.hardware.profile import Profile, load_profile
from simlab.policies import Setting, Static
from simlab.policies.specs import parse_grid
from simlab.policies.traits import role_of
from simlab.reporting.cases import Case
from simlab.reporting.columns import INTERVAL, NO_WINNER, NOT_MEASURED, RANGE
from simlab.reporting.screening import contenders
from simlab.simulation.counts import ACCEPTED, DRAFTED, Steps, independent_tokens
from simlab.simulation.options import Options
from simlab.simulation.prices import Charges, Prices
from simlab.simulation.serving.loads import loads_of
from simlab.simulation.serving.simulator import Simulator
from simlab.simulation.serving.sweep import swept
from simlab.simulation.statistics.comparison import RIVALS, Comparison
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.results import fastest_rows, table_of
from simlab.simulation.sweeps.running import score_trace
from simlab.simulation.sweeps.scoring import Scorer
from simlab.simulation.sweeps.workers import workers
from simlab.traces.tree_shape import TreeShape


def featured(comparison: Comparison, dynamic: int = 1) -> list[Setting]:
    """Return the best static setting, the best few dynamic ones, the best tree, and the oracle."""
    ranked = comparison.methods.sort_values("speedup", ascending=False)
    counts = {"static": 1, "dynamic": dynamic, "tree": 1, "bound": 1}
    return [
        comparison.policies[spec] for role, n in counts.items() for spec in ranked[ranked["role"] == role]["policy"][:n]
    ]


def job_of(comparison: Comparison) -> Job:
    """Return a job that can replay each policy's best setting."""
    settings = [comparison.policies[spec] for spec in comparison.methods["policy"]]
    return Job(comparison.trace.header, comparison.options, [comparison.profile], comparison.trace).prepare(
        comparison.trace, settings
    )


def speedup_by_length(comparison: Comparison) -> pd.DataFrame:
    """Tabulate every static length, each other policy at its best setting, and the textbook formula."""
    table, trace = comparison.sweep, comparison.trace
    job = Job(trace.header, comparison.options, [comparison.profile], trace)
    static = table[table["role"] == "static"].sort_values("param_k")
    named = table["policy"].isin(comparison.methods["policy"])
    others = table[named & table["role"].isin(["dynamic", "bound"])].sort_values("family")
    parts = [static.assign(length=static["param_k"]), others.assign(length=others["mean_drafted"])]
    data = pd.concat(parts)[["family", "role", "policy", "fidelity", "length", "speedup", *INTERVAL, *RANGE]]
    if job.schedule.overlaps or not job.drafter.traits.right_by_position:
        return data  # The formula is for a drafter that takes one pass a token.
    lengths, shortest = static["param_k"].to_numpy(int), static.iloc[0]
    grid = np.linspace(0, 1, 2001)  # Find the acceptance at which the formula gives the shortest draft's tokens.
    acceptance = np.interp(shortest["tokens_per_round"], [independent_tokens(a, lengths[:1])[0] for a in grid], grid)
    costs = job.prices(comparison.policies[shortest["policy"]]).costs()
    flat = Profile(draft_ms=costs.draft_ms, target_ms=costs.target_ms)
    round_ms = Prices([flat], Charges(Cost())).step_times(Steps(lengths, lengths, 0)).total_ms[:, 0]
    speedup = independent_tokens(acceptance, lengths) * flat.target_ms / round_ms
    labels = {"family": "textbook", "role": "formula", "policy": f"acceptance={acceptance:.3f}"}
    return pd.concat([data, pd.DataFrame(labels | {"fidelity": "estimated", "length": lengths, "speedup": speedup})])


def speedup_by_nodes(comparison: Comparison) -> pd.DataFrame:
    """Tabulate each shape of tree at every node budget, beside the static chains, whose nodes are their length."""
    table = comparison.sweep
    trees, chains = (table[table["role"] == role] for role in ("tree", "static"))
    shapes = [TreeShape(int(row.param_topk), int(row.param_steps)).spec for row in trees.itertuples()]
    parts = [
        chains.assign(shape="chain", nodes=chains["param_k"]),
        trees.assign(shape=shapes, nodes=trees["param_nodes"]),
    ]
    columns = ["shape", "role", "policy", "fidelity", "pricing", "nodes", "tokens_per_round", "speedup"]
    columns += [*INTERVAL, *RANGE]
    return pd.concat(parts)[columns].astype({"nodes": int})


def methods(comparison: Comparison) -> pd.DataFrame:
    """Tabulate each policy on held-out prompts, with its intervals."""
    columns = ["family", "role", "policy", "fidelity", "speedup", *INTERVAL, "over_static_low", "over_static_high"]
    return comparison.methods[[*columns, "beats_static", *RANGE]].assign(pricing=comparison.profile.pricing)


def methods_by_case(cases: Sequence[Case]) -> pd.DataFrame:
    """Tabulate each case's best static chain, dynamic chain and tree, on held-out prompts."""
    parts = []
    for case in cases:
        rows = methods(case.comparison).query("role != 'bound'")
        rows = rows.loc[rows.groupby("role", sort=False)["speedup"].idxmax()]
        parts.append(rows.assign(case=case.slug, drafter=case.drafter, dataset=case.dataset, target=case.target))
        parts[-1] = parts[-1].assign(machine=case.machine, model=case.model)
    columns = ["case", "drafter", "dataset", "target", "role", "family", "policy", "fidelity", "pricing", "speedup"]
    return pd.concat(parts, ignore_index=True)[[*columns, *INTERVAL, *RANGE, "machine", "model"]]


def under_load(
    comparison: Comparison, concurrency: Sequence[int] | None = None, rate: Sequence[float] | None = None
) -> pd.DataFrame:
    """Run `simlab.sweep_load` for the best static length, dynamic policy and tree, and for a draft of one token.

    A draft of one token is often the last to pay. The server forms its own batches, on one device.
    """
    settings = parse_grid([Static(k=1), *(setting for setting in featured(comparison) if role_of(setting) != "bound")])
    options = replace(comparison.options, batch_size=1, schedule=Options.schedule)
    simulator = Simulator(comparison.trace, comparison.profile, options)
    return swept(simulator, settings, loads_of(comparison.profile, concurrency, rate), skip=True)[0]


_DRAFTER_COSTS = (0.01, 0.03, 0.1, 0.2, 0.4)  # These are shares of the target's pass.
_BATCH_SIZES = (1, 4, 16, 64)
_DRAFTER_SCALES = np.geomspace(1 / 64, 64, 13)  # These multiply the present drafting time, and include 1.
_TIE = 1.002  # A dynamic setting that only ties with a static one has not won.


def winners(comparison: Comparison) -> pd.DataFrame:
    """Tabulate the fastest setting at each drafter cost and batch size, tuned and scored on the first row group.

    `today` marks the comparison's own. Any other batch size beyond the profile's timings has the winner "not measured".
    It tries every static length, but only the `contenders` of the other policies, so a sweep may find a little more.
    """
    profile, trace, options = comparison.profile, comparison.trace.first_row_group(), comparison.options
    rows = comparison.sweep[comparison.sweep["role"].isin(["static", *RIVALS])]
    paid = Job(trace.header, options).drafter.cost.passes
    today = (profile.draft_ms or 0.0) / profile.target_ms if paid else 0.0
    costs = sorted([today, *(cost for cost in _DRAFTER_COSTS if paid and f"{cost:.3g}" != f"{today:.3g}")])
    profiles = [
        (profile if cost == today else load_profile(profile, draft_ms=cost * profile.target_ms)).model_copy(
            update={"name": str(cost)}
        )
        for cost in costs
    ]
    tried = rows["policy"][rows.index.isin(contenders(rows, _DRAFTER_SCALES)) | (rows["role"] == "static")]
    policies, parts = [comparison.policies[spec] for spec in tried], []
    with workers() as pool:
        for size in sorted({*_BATCH_SIZES, options.batch_size}) if options.can_batch else [1]:
            if size > max(profile.batch, default=1) and size != options.batch_size:
                parts.append(pd.DataFrame({"drafter_cost": costs, "batch_size": size, "winner": NOT_MEASURED}))
                continue
            scores = score_trace(trace, policies, profiles, replace(options, batch_size=size), pool, skip=True)
            table = table_of(scores, trace.name)
            merit = table["speedup"] * np.where(table["role"] == "static", _TIE, 1)
            best = fastest_rows(table, ["hardware"], merit)
            best = best.assign(drafter_cost=costs, winner=best["family"].where(best["speedup"] > 1, NO_WINNER))
            parts.append(best.assign(pricing="estimated") if size > max(profile.batch, default=1) else best)
    cells = pd.concat(parts, ignore_index=True)
    cells["today"] = cells["drafter_cost"].eq(today) & cells["batch_size"].eq(options.batch_size)
    return cells[["drafter_cost", "batch_size", "winner", "policy", "fidelity", "speedup", "pricing", "today"]]


_TURNS = 12


def _at_best(comparison: Comparison) -> pd.DataFrame:
    return comparison.sweep[comparison.sweep["policy"].isin(comparison.methods["policy"])]


def time_split(comparison: Comparison) -> pd.DataFrame:
    """Split a token's milliseconds into their parts, for each policy's best setting."""
    rows = _at_best(comparison)
    rest_ms = (rows["total_ms"] - rows["drafter_ms"] - rows["verify_ms"]).clip(lower=0)
    parts = {"drafting_ms": rows["drafter_ms"], "verifying_ms": rows["verify_ms"], "overhead_ms": rest_ms}
    parts["plain_ms"] = rows["baseline_ms"]
    return rows[["family", "policy", "fidelity"]].assign(**{name: ms / rows["tokens"] for name, ms in parts.items()})


def speedup_losses(comparison: Comparison) -> pd.DataFrame:
    """Tabulate how the speedup falls from the ideal as each real cost is added, in the order of the columns.

    The ideal is the same rounds with only the accepted tokens drafted, a flat verify pass and no overhead.
    """
    rows = _at_best(comparison)
    flat_ms = np.minimum(rows["rounds"] * rows["baseline_ms"] / rows["tokens"], rows["verify_ms"])
    work = rows[["drafted", "draft_passes"]].max(axis=1).where(rows["role"] != "tree", rows["draft_passes"])
    # A one-pass head's block costs the same however much of it is rejected.
    one_pass = Job(comparison.trace.header, comparison.options).drafter.cost.width
    useful = 1 if one_pass else rows["accepted"] / np.maximum(work, 1)
    stages = (
        flat_ms + useful * rows["drafter_ms"],
        flat_ms + rows["drafter_ms"],
        rows["verify_ms"] + rows["drafter_ms"],
    )
    ideal, drafted, verified = (rows["baseline_ms"] / ms for ms in stages)
    losses = {
        "rejected_drafts": ideal - drafted,
        "verify_width": drafted - verified,
        "overhead": verified - rows["speedup"],
    }
    return rows[["family", "policy", "fidelity", "speedup"]].assign(ideal=ideal, **losses)


def timeline(comparison: Comparison, job: Job) -> pd.DataFrame:
    """Tabulate when each of two devices is busy, in the first turns of the first request."""
    policy = featured(comparison)[0]
    rounds, prices = Scorer(job, comparison.trace.row_group(0), 0).rounds(policy), job.prices(policy)
    count = min(_TURNS, rounds.offsets[1])
    took_ms, drafter_ms, target_ms, *_ = (ms[:count, 0] for ms in job.schedule.turn_times(rounds, prices))
    times = {"start_ms": np.cumsum(took_ms) - took_ms, "drafter_ms": drafter_ms, "target_ms": target_ms}
    return pd.DataFrame(times | {"verified": rounds.log[:count, DRAFTED], "accepted": rounds.log[:count, ACCEPTED]})
