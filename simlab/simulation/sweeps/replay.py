"""The replay of one policy on one trace, with figures for each request, each round, and each drafter of a stack."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.core.files import several
from simlab.core.metrics import measure
from simlab.core.notes import Note, announce
from simlab.drafters.stack import Stacked
from simlab.hardware.profile import Hardware, Profile
from simlab.policies import Setting
from simlab.policies.specs import PolicyLike, parse_policy
from simlab.policies.traits import role_of, traits
from simlab.simulation.counts import ACCEPTED, DEPTH, DRAFTED, EMITTED, PASSES, START, Counts, Rounds, tally
from simlab.simulation.options import Options
from simlab.simulation.pairing import Traces, fingerprints, named_traces, paired, profiles_for, same_outputs, side_of
from simlab.simulation.picking import team_of
from simlab.simulation.replaying.stacking import StackedRounds
from simlab.simulation.sums import figures
from simlab.simulation.sweeps.caveats import setting_caveats
from simlab.simulation.sweeps.job import Job, check_costs, in_replay_order
from simlab.simulation.sweeps.results import caveats_of
from simlab.simulation.sweeps.running import score_trace, sequential_speedups
from simlab.simulation.sweeps.scoring import Scorer, scorers
from simlab.simulation.sweeps.trajectory import as_lists, drafts_of, kept_rounds, targets_of
from simlab.simulation.sweeps.workers import workers
from simlab.traces import Trace, TraceLike, load_trace
from simlab.traces.row_group import Ragged

if TYPE_CHECKING:
    import pandas as pd  # Importing pandas takes longer than a replay, so only code that makes a table imports it.

_ROUND_COLUMNS = {
    "start": START, "drafted": DRAFTED, "accepted": ACCEPTED, "passes": PASSES, "tokens": EMITTED, "depth": DEPTH,
}  # fmt: skip
_SHARE_SUMS = {"tokens": EMITTED, "drafted": DRAFTED, "accepted": ACCEPTED, "draft_passes": PASSES}
_ROUNDS_AT_ONCE = 4096  # This many rounds of a stack are priced in one call.
_PRICED = re.compile(r"speedup|(^|_)ms($|_)|drafter_share|fidelity_|pricing|hardware")
NO_DRAFT = "(no draft)"


class _Kept(NamedTuple):
    """One row group's rounds, without the tables that replay made them from."""

    rounds: Rounds
    drafters: np.ndarray | None = None  # For a stack, this names each round's drafter.
    drafts: Ragged | None = None  # The drafts are kept only if no table holds them.


def _keep(scorer: Scorer, setting: Setting, rounds: Rounds) -> _Kept:
    kept, stack = _Kept(Rounds(rounds.log.copy(), *rounds[1:])), scorer.job.drafter
    if not isinstance(rounds, StackedRounds):
        return kept
    drafters = np.array(_owner_names(stack), object)[_owners(stack, rounds)] if isinstance(stack, Stacked) else None
    return _Kept(kept.rounds, drafters, drafts_of(scorer, setting, rounds))


@dataclass(eq=False)
class Replay:
    """The result of `replay`. `summary` holds the pooled figures, and `notes` the caveats on them.

    For a stack of drafters, `shares` has each one's part of the rounds, the tokens and the time.
    """

    summary: dict[str, Any]
    notes: list[Note]
    shares: pd.DataFrame | None
    _columns: dict[str, Any] = field(repr=False)  # These become `requests` when that is first used.
    _trace: Trace = field(repr=False)
    _policy: Setting = field(repr=False)
    _job: Job = field(repr=False)
    _kept_rounds: tuple[_Kept, ...] = field(repr=False)

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row for each request, with its id, its group and the figures that the summary pools."""
        import pandas as pd

        return pd.DataFrame(self._columns)

    @property
    def speedup(self) -> float:
        """The time of plain decoding over that of the policy, pooled over the requests."""
        if "speedup" not in self.summary:
            raise SimlabError("A speedup needs times. Give `hardware`, or `draft_ms` and `target_ms`.")
        return self.summary["speedup"]

    @property
    def typical_request(self) -> str:
        """The id of the request with the median tokens a round. Outputs under half the median length are left out."""
        requests = self.requests[self.requests["tokens"] >= self.requests["tokens"].median() / 2]
        return str(requests.sort_values(["tokens_per_round", "id"])["id"].iloc[(len(requests) - 1) // 2])

    def _tables(self, indices: range, tokens: bool) -> Iterator[pd.DataFrame]:
        """Yield a table of the rounds of each of these row groups."""
        import pandas as pd

        job, policy = self._job, self._policy
        columns = job.columns_for([policy]) + (["extra"] if job.drafter.traits.is_log else [])
        first = 0 if job.in_order(policy) and not self._kept_rounds else indices[0]
        row_groups = (self._trace.row_group(index, columns) for index in range(first, indices.stop))
        for index, scorer in enumerate(scorers(job, row_groups, first), first):
            kept = self._kept_rounds[index] if self._kept_rounds else _keep(scorer, policy, kept_rounds(scorer, policy))
            if index not in indices:
                continue
            rounds = kept.rounds
            table = pd.DataFrame(rounds.log[:, list(_ROUND_COLUMNS.values())], columns=list(_ROUND_COLUMNS))
            table.insert(0, "id", np.repeat(scorer.row_group.ids, np.diff(rounds.offsets)))
            if kept.drafters is not None:
                table["drafter"] = kept.drafters
            if tokens:
                drafts, targets = kept.drafts or drafts_of(scorer, policy, rounds), targets_of(scorer, policy, rounds)
                table = table.assign(draft=as_lists(drafts), target=as_lists(targets))
            yield table

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round, with the columns id, start, drafted, accepted, passes, tokens and depth.

        For an estimate, the rounds are one draw of it. For a stack, there is also the column drafter. `draft` lists the
        ids that were proposed, and `target` those that the target emitted. None stands for an id that the trace does
        not hold, or for a whole list of such ids.
        """
        return self.rounds_of()

    def rounds_of(self, request: str | None = None, tokens: bool = True) -> pd.DataFrame:
        """Return the rows of `rounds` for one request, or for all. Leaving out the `tokens` saves time and memory."""
        import pandas as pd

        if request is None:
            return pd.concat(self._tables(range(self._trace.row_group_count), tokens), ignore_index=True)
        index = self._trace.find(str(request))[0]
        table = next(self._tables(range(index, index + 1), tokens))
        return table[table["id"] == str(request)].reset_index(drop=True)

    def to_dict(self, rounds: bool = False, tokens: bool = False) -> dict[str, Any]:
        """Return what `simlab replay --json` prints."""
        names, columns = zip(*((name, np.asarray(cells, object).tolist()) for name, cells in self._columns.items()))
        # NaN is the only value that differs from itself, and JSON has no form for it.
        requests = [{name: None if cell != cell else cell for name, cell in zip(names, row)} for row in zip(*columns)]
        if rounds or tokens:
            table = self.rounds_of(tokens=tokens)
            log = table.filter(["start", "drafted", "accepted", "draft", "target"]).to_dict("records")
            edges = [*np.flatnonzero(table["start"].to_numpy() == 0), len(log)]
            for request, low, high in zip(requests, edges, edges[1:]):
                request["log"] = log[low:high]
        shares = {} if self.shares is None else {"shares": self.shares.to_dict("records")}
        return self.summary | shares | {"notes": self.notes, "per_request": requests}


def replayed(trace: Trace, setting: Setting, profile: Profile, options: Options) -> Replay:
    """Do what `replay` does, for a trace that is already in replay order. Return the notes without warning of them."""
    by_row_group: dict[int, tuple[Any, ...]] = {}

    def watch(scorer: Scorer, ran: Setting, rounds: Rounds, request_sums: np.ndarray) -> None:
        row_group, kept = scorer.row_group, None if scorer.job.replays_again(ran) else _keep(scorer, ran, rounds)
        shares = _share_sums(scorer.job, ran, rounds)
        by_row_group[scorer.index] = row_group.ids, row_group.groups, request_sums[:, 0], kept, shares

    with workers() as pool:
        scores = score_trace(trace, [setting], [profile], options, pool, watch=watch, detailed=True)
        job, setting = scores.job, scores.policies[0]
        modelled, overlaps = job.is_modelled(setting), job.schedule.overlaps
        pooled = figures(scores.sums[0], modelled, overlaps, options.with_prefill)
        if overlaps:
            pooled["sequential_speedup"] = sequential_speedups(trace, scores, [profile], pool)
    summary = {"policy": setting.spec, "role": role_of(setting), "hardware": profile.name, "pricing": profile.pricing}
    summary |= {"drafter": job.drafter.spec} | {name: values.item() for name, values in pooled.items()}
    ids, groups, request_sums, kept, shares = zip(*(by_row_group[index] for index in sorted(by_row_group)))
    columns = {"id": list(chain(*ids)), "group": list(chain(*groups)), "policy": [setting.spec] * len(trace)}
    columns |= figures(np.concatenate(request_sums), modelled, overlaps, options.with_prefill)
    by_drafter = _shares_table(job.drafter, np.sum(shares, 0)) if isinstance(job.drafter, Stacked) else None
    notes, kept = caveats_of(scores), () if job.replays_again(setting) else kept
    return Replay(summary, notes, by_drafter, columns, trace, setting, job, kept)


def _counted(trace: Trace, setting: Setting, options: Options) -> Replay:
    """Replay with no times. The rounds do not depend on them, so any will do, and all that they affect is left out."""
    check_costs(setting, None)
    result = replayed(trace, setting, Profile(draft_ms=1.0, target_ms=1.0, verify_token_ms=1.0), options)
    check_costs(result._policy, None)  # Some policies show that they read costs only as they run.
    result.summary, result._columns = (
        {name: value for name, value in one.items() if not _PRICED.search(name)}
        for one in (result.summary, result._columns)
    )
    result.shares = None if result.shares is None else result.shares.drop(columns=["total_ms", "time_share"])
    result.notes = setting_caveats(result._job, [result._policy])
    announce(result.notes)
    return result


def _team(
    named: dict[str, Trace], offered: list[list[Profile]], options: Options
) -> tuple[Profile, Options, list[Note]]:
    """Return the profile and the options with which a policy picks among these traces' drafters, and the caveats."""
    sides = {name: side_of(trace, fingerprints(trace)[1]) for name, trace in named.items()}
    if len(firsts := list(same_outputs(sides))) > 1:
        raise SimlabError(
            f"{firsts[0]} and {firsts[1]} are not of one target's outputs, so no policy can pick between them. Record "
            "their drafters together, with `simlab record --drafter A --drafter B --out DIR`."
        )
    if options.drafter is not None:
        raise SimlabError("With several traces, the drafters are theirs. Leave out --drafter.")
    pricings, notes = paired(list(sides.values()), offered)
    stack, machines = team_of(named, pricings)
    return _only([pricing.profile for pricing in machines]), replace(options, drafter=stack), notes


def _only(profiles: list[Profile]) -> Profile:
    if len(profiles) > 1:
        raise SimlabError(f"A replay is priced on one machine, but {len(profiles)} are given. Use `simlab sweep`.")
    return profiles[0]


@public
def replay(
    trace: Traces,
    policy: PolicyLike,
    hardware: Hardware = None,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    ar_trace: TraceLike | None = None,
    **options: Any,
) -> Replay:
    """Replay one policy and price it. `options` are the fields of `simlab.Options`.

    With no hardware and no times, the result has only the counts, such as `tokens_per_round`.

    A policy that defines `pick_drafter` takes several traces of one target's outputs, or their folder, and `hardware`
    that times each one's drafter.

    `ar_trace` is a draft model's recording of the same prompts, which may be `trace` itself. With it, the summary and
    each request get `win_over_ar`: the speedup over that of the draft model's best static length.
    """
    given, settled, named, machines = parse_policy(policy), Options(**options), named_traces(trace), several(hardware)
    trace = in_replay_order(next(iter(named.values())), settled)
    if len(named) == 1 and all(cost is None for cost in (hardware, draft_ms, target_ms, ar_trace)):
        return _counted(trace, given, settled)
    offered = [profiles_for(one.header, machines, draft_ms, target_ms) for one in named.values()]
    if len(named) > 1:
        profile, settled, notes = _team(named, offered, settled)
    else:
        profile, notes = _only(offered[0]), []
    result = replayed(trace, given, profile, settled)
    result.notes += notes
    if ar_trace is not None:
        from simlab.simulation.sweeps.ar_rival import rival_of

        ar_trace = load_trace(ar_trace)
        sides = [side_of(trace, 0, [settled.drafter]), side_of(ar_trace, 0)]
        theirs = paired(sides, [offered[0], profiles_for(ar_trace.header, machines, draft_ms, target_ms)])[0][1]
        rival, notes = rival_of(trace, ar_trace, theirs[0].profile, replace(settled, drafter=None, acceptance=None))
        wins = {"ar_policy": rival.policy, "ar_speedup": rival.speedup, "win_over_ar": result.speedup / rival.speedup}
        result.summary, result.notes = result.summary | wins, result.notes + notes
        result._columns |= {"ar_speedup": rival.speedups, "win_over_ar": result._columns["speedup"] / rival.speedups}
    announce(result.notes)
    return result


def _owner_names(stack: Stacked) -> list[str]:
    return [*(member.spec for member in stack.members), NO_DRAFT]


def _owners(stack: Stacked, rounds: StackedRounds) -> np.ndarray:
    """Return each round's index in `_owner_names`. A model owns any round that it ran in, even with a dropped draft."""
    return np.where((rounds.log[:, DRAFTED] > 0) | (rounds.log[:, PASSES] > 0), rounds.winners, len(stack.members))


def _round_ms(job: Job, setting: Setting, rounds: Rounds) -> np.ndarray:
    """Return the time of each round, by pricing it as a separate request."""
    if traits(setting).picks:
        return job.schedule_of(setting).turn_times(rounds, job.prices(setting)).total_ms[:, 0]
    prompt_tokens = np.repeat(rounds.prompt_tokens, np.diff(rounds.offsets))
    size, parts = _ROUNDS_AT_ONCE if job.schedule.sums_counts else len(rounds.log), []
    for low in range(0, len(rounds.log), size):
        log = rounds.log[low : low + size]
        singly = Rounds(log, np.arange(len(log) + 1), prompt_tokens[low : low + size])
        rows, _, lengths = tally(*singly)
        times = job.schedule_of(setting).times(singly, Counts(rows, lengths), job.prices(setting))
        parts.append(times.total_ms[:, 0])
    return np.concatenate(parts)


def _share_sums(job: Job, setting: Setting, rounds: Rounds) -> np.ndarray | None:
    """Return one row group's sums [sums, owners] under the job's first profile, or None if the drafter is no stack."""
    if not isinstance(job.drafter, Stacked) or not isinstance(rounds, StackedRounds):
        return None
    owners = _owners(job.drafter, rounds)
    weights = [None, *(rounds.log[:, column] for column in _SHARE_SUMS.values()), _round_ms(job, setting, rounds)]
    return np.array([np.bincount(owners, weight, len(job.drafter.members) + 1) for weight in weights])


def _shares_table(stack: Stacked, sums: np.ndarray) -> pd.DataFrame:
    """Return a row for each drafter, and one for the rounds with no draft. The times leave out prefill."""
    import pandas as pd

    counts = dict(zip(("rounds", *_SHARE_SUMS), np.rint(sums[:-1]).astype(np.int64)))
    table = pd.DataFrame({"drafter": _owner_names(stack), **counts, "total_ms": sums[-1]})
    table["acceptance_rate"] = measure("acceptance_rate", table)
    for name, column in (("round", "rounds"), ("token", "tokens"), ("time", "total_ms")):
        table[f"{name}_share"] = table[column] / table[column].sum()
    return table
