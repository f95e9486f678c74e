"""A fair comparison: each policy, the static length included, is tuned on some prompts and scored on the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from simlab.core.errors import number_of, one_of, public
from simlab.core.notes import Note, announce
from simlab.hardware.profile import Profile, ProfileLike, load_profile
from simlab.policies import Setting
from simlab.policies.specs import Policies
from simlab.simulation.choice import verdict_words
from simlab.simulation.named_devices import on_device
from simlab.simulation.options import Options
from simlab.simulation.statistics.entrants import (
    Entrants,
    edges_of,
    entrants,
    namesake_caveats,
    score_entrants,
    tuning_caveats,
)
from simlab.simulation.statistics.resampling import Estimate, HeldOut, Resampler, best_and_ties, interval, pairs_of
from simlab.simulation.sums import FIDELITIES
from simlab.simulation.sweeps.job import in_replay_order
from simlab.simulation.sweeps.results import caveats_of, fastest_rows, table_of
from simlab.simulation.sweeps.running import Scores
from simlab.simulation.sweeps.scoring import Watch
from simlab.traces import Trace, TraceLike, load_trace
from simlab.traces.trace import chat_keys, request_groups

RIVALS = ["dynamic", "tree"]  # These roles are measured against a static length.
_MOST_GROUPS = 40  # Any further groups are shown as one.
_SETTINGS_AT_ONCE = 2000  # The resamples of this many settings are held in memory together.
# A program may read methods.csv by position, so these stay in this order.
_FIRST_COLUMNS = [
    "family", "role", "policy", "fidelity", "speedup", "speedup_low", "speedup_high", "mean_speedup", "over_static",
    "over_static_low", "over_static_high", "beats_static", "tuned_on_all", "headroom_share",
]  # fmt: skip


@dataclass
class Comparison:
    """The result of `compare`, whose `verdict` says the outcome in words.

    `methods` has each policy's held-out speedup and its interval, `groups` the same for each group of requests, and
    `pairs` their ratios. `best` names the fastest policy, and `winner` names it only if it beats the best fixed length
    beyond noise. `sweep` has every setting, scored on all the prompts.
    """

    verdict: str
    winner: str | None  # This dynamic policy or tree beats the best static length beyond noise.
    methods: pd.DataFrame
    groups: pd.DataFrame
    sweep: pd.DataFrame
    notes: list[Note]
    trace: Trace
    profile: Profile
    options: Options
    policies: dict[str, Setting]  # The keys are specs.
    best: str  # This is the fastest policy that can run, whether or not its lead is within noise.
    ties: list[str]  # The best does not beat these policies beyond noise. The fastest is first.
    pairs: pd.DataFrame
    voiding: list[Note]  # These notes mean that the speedups are those of no real pair on a real machine.
    usual: list[str]  # These families were tuned over their usual grid.
    held_out: dict[str, HeldOut]  # The keys are families.
    resampler: Resampler
    request_ms: np.ndarray  # Its shape is [rows of sweep, requests].
    plain_ms: np.ndarray  # This is each request's time under plain decoding.

    def between(self, family: str, other: str) -> Estimate:
        """Return how many times as fast one policy is as another on held-out prompts, with a paired 95% interval."""
        first, second = (self.held_out[one_of("policy", name, self.held_out)] for name in (family, other))
        return first.over(second)


def _answered(parts: list[Scores], trace: Trace) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the sweep without plain decoding, its times [rows, requests], and the times of plain decoding."""
    parts = [scores for scores in parts if len(scores.refused) < len(scores.policies)]
    table = pd.concat([table_of(scores, trace.name) for scores in parts], ignore_index=True)
    times = ((part, part.request_ms) for part in parts if part.request_ms is not None)
    request_ms = np.array([ms[0] for part, rows in times for row, ms in enumerate(rows) if row not in part.refused])
    for part in parts:
        part.request_ms = None  # On a long trace, these times are most of the memory in use.
    return table.iloc[1:].reset_index(drop=True), request_ms[1:], request_ms[0].astype(float)


def _with_intervals(table: pd.DataFrame, request_ms: np.ndarray, plain: np.ndarray, by: Resampler) -> pd.DataFrame:
    """Return the sweep with each setting's 95% interval over prompts, which its fidelity widens."""
    blocks = np.split(request_ms, range(_SETTINGS_AT_ONCE, len(table), _SETTINGS_AT_ONCE))
    value, low, high = np.hstack([interval(plain[:, None] / by.totals(block), by.units) for block in blocks])
    return table.assign(
        speedup_ci_low=table["fidelity_low"] * low / value, speedup_ci_high=table["fidelity_high"] * high / value
    )


def _family_row(rows: pd.DataFrame, top: pd.Series, setting: Setting, held: HeldOut, static: HeldOut) -> dict[str, Any]:
    """Return a family's figures. `rows` are all the settings tried, and `top` is the best on all the prompts."""
    speedup, gain = held.speedup, held.over(static)
    return {
        "speedup": speedup.value,
        "speedup_low": np.fmin(speedup.low, speedup.value * held.low_share) * top["speedup_low"] / top["fidelity_low"],
        "speedup_high": np.fmax(speedup.high, speedup.value * held.high_share)
        * top["speedup_high"]
        / top["fidelity_high"],
        **dict(zip(("over_static", "over_static_low", "over_static_high"), gain)),
        "tuned_on_all": held.tuned_on_all,
        "speedup_ci_low": speedup.low,
        "speedup_ci_high": speedup.high,
        "fidelity_low": speedup.value * held.low_share,
        "fidelity_high": speedup.value * held.high_share,
        "tokens_per_round": top["tokens_per_round"],
        "settings": len(rows),
        "edge": edges_of(rows, setting),
    }


def _headroom_shares(families: pd.DataFrame) -> pd.Series:
    speedup = families.set_index("family")["speedup"]
    headroom = speedup.get("oracle", np.nan) - speedup["static"]
    shares = (families["speedup"] - speedup["static"]) / (headroom if headroom > 0 else np.nan)
    return shares.where(families["role"] != "tree")  # The oracle bounds only chains.


def comparison_of(
    trace: Trace, entered: Entrants, profile: Profile, options: Options, watch: Watch | None = None
) -> Comparison:
    """Compare the entrants on a trace that is already in replay order."""
    parts = score_entrants(trace, entered, profile, options, watch)
    known = {policy.spec: policy for scores in parts for policy in scores.policies}
    table, request_ms, plain_ms = _answered(parts, trace)
    prompts = chat_keys(trace)
    resampler = Resampler(len(trace), options.seed, prompts=prompts)
    plain = resampler.totals(plain_ms)[:, 0]
    table = _with_intervals(table, request_ms, plain, resampler)

    tried = table if entered.screened_out is None else pd.concat([table, entered.screened_out.assign(speedup=0.0)])
    held: dict[str, HeldOut] = {}
    family_rows, held_ms = [], []
    for _, rows in table[table["role"] != "recorded"].groupby("family", sort=False):  # Static comes first.
        top = fastest_rows(rows, ["family"]).iloc[0]
        name, (totals, chosen) = top["family"], resampler.cross_fit(request_ms[rows.index])
        shares = top["fidelity_low"] / top["speedup"], top["fidelity_high"] / top["speedup"]
        held[name] = HeldOut(plain / totals, resampler.units, *shares, top["speedup"])
        held_ms.append(request_ms[rows.index[chosen], np.arange(len(chosen))].astype(float))
        fidelity = max(rows["fidelity"].iloc[np.unique(chosen)], key=FIDELITIES.index)
        family_rows.append(
            {"family": name, "role": top["role"], "policy": top["policy"], "fidelity": fidelity}
            | {"mean_speedup": (plain_ms / held_ms[-1]).mean()}
            | _family_row(tried[tried["family"] == name], top, known[top["policy"]], held[name], held["static"])
        )

    families = pd.DataFrame(family_rows)
    rivals = list(families["family"][families["role"].isin(RIVALS)])
    best, ties = best_and_ties({name: held[name] for name in ("static", *rivals)})
    families = families.assign(
        beats_static=[name in rivals and held[name].beats(held["static"], len(rivals)) for name in held],
        headroom_share=_headroom_shares(families),
        is_best=families["family"] == best,
        ties_best=families["family"].isin(ties),
    )
    # Notes go into a page that is shared, so they name the trace and not its path.
    for scores in parts:
        scores.refused = {row: cause.replace(trace.source, trace.name) for row, cause in scores.refused.items()}
    notes = [note for scores in parts for note in caveats_of(scores)]
    notes += namesake_caveats(known.values())
    voiding = list(dict.fromkeys(note for note in notes if note.severity == "void"))
    return Comparison(
        *_verdict(families, resampler.prompts),
        methods=families[[*_FIRST_COLUMNS, *families.columns.drop(_FIRST_COLUMNS)]],
        groups=_group_table(trace, families, plain_ms, np.array(held_ms), prompts, options.seed),
        sweep=table,
        notes=list(dict.fromkeys(voiding + tuning_caveats(tried) + notes)),
        trace=trace,
        profile=profile,
        options=options,
        policies=known,
        best=best,
        ties=ties,
        pairs=pairs_of(held, len(rivals)),
        voiding=voiding,
        usual=[name for name in entered.usual if name in held],
        held_out=held,
        resampler=resampler,
        request_ms=request_ms,
        plain_ms=plain_ms,
    )


@public
def compare(
    trace: TraceLike,
    policies: Policies | None = None,
    hardware: ProfileLike | None = None,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    with_usual: bool = False,
    **options: Any,
) -> Comparison:
    """Compare the policies' families on one trace and one profile. `options` are the fields of `simlab.Options`.

    A built-in policy that is named with no values is tuned over its usual grid. With `with_usual`, or with no
    `policies`, so is every one that the trace can answer.
    """
    settled, opened = Options(**options), load_trace(trace)
    profile = load_profile(on_device(hardware, opened.header), draft_ms=draft_ms, target_ms=target_ms)
    met = in_replay_order(opened, settled)
    comparison = comparison_of(met, entrants(met, policies, settled, with_usual, "usual"), profile, settled)
    announce(comparison.notes)
    return comparison


def _group_table(
    trace: Trace, families: pd.DataFrame, plain_ms: np.ndarray, held_ms: np.ndarray, prompts: np.ndarray, seed: int
) -> pd.DataFrame:
    """Return a row for each family and group, from the times [families, requests] under the held-out settings.

    The intervals resample only the group's prompts, and keep those settings.
    """
    groups, parts = pd.Series(request_groups(trace)), []
    groups = groups.where(groups.isin(groups.value_counts().index[:_MOST_GROUPS]), "(other)")
    low_share, high_share = (families[f"fidelity_{end}"] / families["speedup"] for end in ("low", "high"))
    for group in groups.unique():
        rows = np.flatnonzero(groups == group)
        resampler = Resampler(len(rows), seed, prompts=prompts[rows])
        pooled = resampler.totals(plain_ms[rows]) / resampler.totals(held_ms[:, rows])
        mean = resampler.totals(plain_ms[rows] / held_ms[:, rows]) / resampler.totals(np.ones(len(rows)))
        part = families[["family", "fidelity"]].assign(requests=len(rows), speedup=pooled[0], mean_speedup=mean[0])
        part.insert(0, "group", group)
        for name, resampled in (("speedup", pooled), ("mean_speedup", mean)):
            _, low, high = interval(resampled, resampler.units)
            part[f"{name}_ci_low"], part[f"{name}_ci_high"] = low * low_share, high * high_share
        parts.append(part)
    return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)


def _verdict(families: pd.DataFrame, prompts: int) -> tuple[str, str | None]:
    """Return the verdict, and the dynamic policy or tree that beats the best static length beyond noise, if any."""
    static, dynamic = families[families["role"] == "static"].iloc[0], families[families["role"].isin(RIVALS)]
    baseline = f"the best static length ({static.policy}, {static.speedup:.2f}x)"
    marks = {mark for mark in families[families["role"] != "bound"]["fidelity"] if mark != "exact"}
    ending = f"; some figures are {' or '.join(sorted(marks))}." if marks else "."
    top = families[families["is_best"]].iloc[0]
    if prompts < 2:
        return f"One prompt cannot show what is noise; on it, {top.policy} reaches {top.speedup:.2f}x{ending}", None
    if top.speedup <= 1:
        runs = f"the best policy, {top.family}, runs at {top.speedup:.2f}x"
        return f"Speculation {verdict_words(top)} here: {runs}{ending}", None
    if top.speedup_ci_low <= 1:
        ending = f"; the gain over plain decoding is itself within noise{ending}"
    elif top.speedup_low <= 1:
        ending = f"; with the profile's times so unsure, it may be a loss, down to {top.speedup_low:.2f}x{ending}"
    if dynamic.empty:
        interval = f"95% interval {static.speedup_ci_low:.2f} to {static.speedup_ci_high:.2f}"
        return f"The best static length, {static.policy}, gives {static.speedup:.2f}x ({interval}){ending}", None
    clear = dynamic[dynamic["beats_static"]]
    row = (dynamic if clear.empty else clear).sort_values(["is_best", "speedup"]).iloc[-1]
    gain = f"{row.over_static - 1:+.1%}, 95% interval {row.over_static_low - 1:+.1%} to {row.over_static_high - 1:+.1%}"
    subject = ("The best tree" if row.role == "tree" else f"The policy '{row.family}'") + f" ({row.speedup:.2f}x)"
    if not clear.empty:
        others = int(dynamic["ties_best"].sum()) if row.is_best else 0
        tied = f" It is within noise of {number_of(others, 'rival')}." if others else ""
        return f"{subject} beats {baseline} on held-out prompts ({gain}){ending}{tied}", row.family
    if row.over_static_high < 1:
        rivals = "dynamic policy or tree" if "tree" in set(dynamic["role"]) else "dynamic policy"
        return f"No {rivals} beats {baseline}: the closest, {row.family}, is slower ({gain}){ending}", None
    tried = f", once {len(dynamic)} comparisons are allowed for" if row.over_static_low > 1 and len(dynamic) > 1 else ""
    return f"{subject} differs from {baseline} only within noise{tried} ({gain}){ending}", None
