"""The replay and pricing of settings on one row group, which is the unit of work on a thread or a cluster."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simlab.core.errors import Unanswerable
from simlab.hardware.target_passes import FIGURE, HIGH, LOW
from simlab.policies import Setting
from simlab.policies.fitting import folds_of, needs_fit
from simlab.policies.traits import Retrace, fitted_copies, is_replayed, traits
from simlab.simulation.counts import (
    N_ACCEPTED,
    N_DRAFTED,
    N_LONGEST_ACCEPTED,
    N_LONGEST_DRAFTED,
    N_OPEN_PASSES,
    N_PASSES,
    N_ROUNDS,
    N_SCALARS,
    Counts,
    Rounds,
    add_summaries,
    tally,
)
from simlab.simulation.prices import Prices, Times
from simlab.simulation.replaying.imputation import DRAWS, imputed_replayers, model_error
from simlab.simulation.replaying.ladder import LadderGrid, LadderPrices, replay_grid
from simlab.simulation.replaying.replayer import Replayer
from simlab.simulation.replaying.shifting import Shift, shifted_replayers
from simlab.simulation.schedules import Batched, Schedule, mix_of
from simlab.simulation.sums import AT, PLAIN_PREFILLS, PREFILLS, SUMS, TOTALS, pool
from simlab.simulation.sweeps.job import Job
from simlab.traces import RowGroup, Trace
from simlab.traces.row_group import offsets_of, prompt_keys

_COUNTED = {
    "rounds": N_ROUNDS,
    "drafted": N_DRAFTED,
    "accepted": N_ACCEPTED,
    "draft_passes": N_PASSES,
    "longest_drafted": N_LONGEST_DRAFTED,
    "longest_accepted": N_LONGEST_ACCEPTED,
    "open_rounds": N_OPEN_PASSES,
}
_TO, _FROM = np.array([(AT[name], column) for name, column in _COUNTED.items()]).T
_TIMED = slice(AT["total_ms"], AT["most_ms"] + 1)
_TOTALS = [AT[name] for name in TOTALS]
_PRICE_ENDS = slice(AT["cheapest_ms"], AT["dearest_ms"] + 1)


class Scored(NamedTuple):
    """The results of some settings on one row group."""

    sums: np.ndarray  # Its shape is [settings, profiles, columns].
    request_ms: np.ndarray  # Its shape is [settings, profiles, requests]. A ladder has no requests unless it is asked.


def prefill_sums(prices: Prices, prompt_tokens: np.ndarray) -> dict[str, Any]:
    """Return the `PREFILLS` and the `PLAIN_PREFILLS` of prompts of these lengths, each as [requests, profiles]."""
    plain_ms, drafter_ms = np.array([prices.prefill_ms(prompt_tokens, end) for end in (FIGURE, LOW, HIGH)]).swapaxes(
        0, 1
    )
    both_ms = plain_ms + drafter_ms
    for times_ms in (plain_ms, both_ms):
        times_ms[LOW:] -= times_ms[FIGURE]
    return dict(zip((*PLAIN_PREFILLS, *PREFILLS), (*plain_ms, *both_ms)))


@dataclass
class _Progress:
    """The progress of one setting through a trace that it replays in order."""

    index: int = -1  # This row group was replayed last.
    rounds: Rounds | None = None  # These are that row group's rounds.
    memory: dict[str, Any] = field(default_factory=dict)


class Scorer:
    """The scorer of one row group. Get any but the first from `scorers`, which carries state from one to the next."""

    def __init__(self, job: Job, row_group: RowGroup, index: int, before: "Scorer | None" = None) -> None:
        self.job, self.row_group, self.index = job, row_group, index
        self._progress: dict[tuple[str, int, int, int], _Progress] = before._progress if before else {}
        self._replayer = job.replayer(row_group)
        self._draws: dict[tuple[str, ...], list[Replayer]] = {}
        self._subsets: dict[bytes, Replayer] = {}
        self._ladder_values: dict[Any, np.ndarray] = {}
        self._bases: dict[tuple[bool, Prices], tuple[np.ndarray, ...]] = {}

    @cached_property
    def _prompt_keys(self) -> list[int]:
        return prompt_keys(self.row_group).tolist()

    def replayers(self, policy: Setting) -> list[Replayer]:
        """Return the one replayer of a recording, or one for each draw of what was never recorded."""
        job, signals = self.job, traits(policy).signals
        if job.fit is None or not is_replayed(policy):
            return [self._replayer]
        if signals not in self._draws:
            seed = [job.options.seed, self.index]
            if isinstance(job.fit, Shift):
                self._draws[signals] = shifted_replayers(self._replayer, job.fit, seed, signals)
            else:
                self._draws[signals] = imputed_replayers(self._replayer, job.fit, seed, bool(signals))
        return self._draws[signals]

    def rounds(self, policy: Setting, profile: int = 0, replayer: Replayer | None = None) -> Rounds:
        if not needs_fit(policy):
            return self._rounds(policy, 0, profile, replayer)
        folds = folds_of(policy)
        if folds is None:
            raise Unanswerable(
                f"'{policy.spec}' is fitted on other prompts than it is scored on, so it needs two or more."
            )
        fold_of = np.array([folds.fold_of.get(key, 0) for key in self._prompt_keys])
        # A policy that learns meets every request, whichever fold scores it. Any other needs only its fold's.
        whole = self.job.in_order(policy) or self._replayer.keeps_drafts
        logs: dict[int, np.ndarray] = {}
        for fold, fitted in enumerate(fitted_copies(policy)):
            rows = np.arange(len(fold_of)) if whole else np.flatnonzero(fold_of == fold)
            if len(rows):
                rounds = self._rounds(fitted, fold, profile, replayer if whole else self._replayer_of(rows))
                edges = rounds.offsets.tolist()
                scored = np.flatnonzero(fold_of[rows] == fold).tolist()
                logs |= {rows[place]: rounds.log[edges[place] : edges[place + 1]] for place in scored}
        ordered = [logs[row] for row in range(len(fold_of))]
        offsets = offsets_of(np.array(list(map(len, ordered))))
        return Rounds(np.concatenate(ordered), offsets, self._replayer.prompt_tokens)

    def _replayer_of(self, rows: np.ndarray) -> Replayer:
        """Return a replayer of just these requests."""
        if (key := rows.tobytes()) not in self._subsets:
            whole = self.row_group
            part = RowGroup(whole.header, whole.table.take(rows), lambda row: whole.place(int(rows[row])))
            self._subsets[key] = self.job.replayer(part)
        return self._subsets[key]

    def _rounds(self, policy: Setting, fold: int, profile: int, replayer: Replayer | None) -> Rounds:
        costs = self.job.prices(policy, profile).costs() if traits(policy).asks_costs else None
        replayer = replayer or self.replayers(policy)[0]
        if not self.job.in_order(policy):
            replayer.memory = {}
            return self.job.schedule.rounds(replayer, policy, costs)
        key = policy.spec, fold, profile, self.replayers(policy).index(replayer)
        progress = self._progress.setdefault(key, _Progress())
        if progress.rounds is None or progress.index != self.index:
            assert progress.index == self.index - 1, "a row group was left out"
            replayer.memory = progress.memory
            progress.rounds, progress.index = self.job.schedule.rounds(replayer, policy, costs), self.index
        return progress.rounds

    def _base(self, replayer: Replayer, prices: Prices) -> tuple[np.ndarray, ...]:
        """Return what no policy changes.

        That is the requests' sums before any round, the same pooled, and each request's baseline and charged prefill.
        """
        key = replayer is self._replayer, prices
        if key not in self._bases:
            tokens = self.row_group.tokens if replayer is self._replayer else np.diff(replayer.table.offsets)
            prompt_tokens, counted = self._replayer.prompt_tokens, self.job.options.with_prefill
            prefills = prefill_sums(prices, prompt_tokens)
            baseline_ms = prices.baseline_ms(tokens, prompt_tokens) + prefills["plain_prefill_ms"] * counted
            prefill_ms, sums = prefills["prefill_ms"] * counted, np.zeros((*baseline_ms.shape, len(SUMS)))
            for name, values in (
                prefills | {"requests": 1, "tokens": tokens[:, None], "baseline_ms": baseline_ms}
            ).items():
                sums[..., AT[name]] = values
            sums[..., _TOTALS] = prefill_ms[..., None]
            self._bases[key] = sums, sums.sum(0, keepdims=True), baseline_ms, prefill_ms
        return self._bases[key]

    @staticmethod
    def _filled(base: np.ndarray, counts: Counts, times: Times) -> np.ndarray:
        """Return the sums of these counts. `times` are under the prices `with_ends`."""
        sums = np.repeat(base, len(counts.rows) // len(base), axis=0)
        sums[..., _TO] = counts.rows[:, None, _FROM]
        if counts.rows.shape[1] > N_SCALARS + counts.lengths:
            sums[..., AT["open_rounds"]] = counts.rows[:, -counts.lengths :].sum(1, keepdims=True)
        by_end = np.array(times).reshape(len(times), len(sums), 3, -1)
        sums[..., _TIMED] += by_end[:, :, FIGURE].transpose(1, 2, 0)
        sums[..., _PRICE_ENDS] += by_end[0][:, LOW:].transpose(0, 2, 1)
        return sums

    def _priced(
        self, rounds: Rounds, replayer: Replayer, schedule: Schedule, prices: Prices, detailed: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums [rows, profiles, columns], and each request's time [profiles, requests].

        The first row of the sums is pooled over the requests. If `detailed`, a row for each request follows.
        """
        each, pooled, baseline_ms, prefill_ms = self._base(replayer, prices)
        rows, total, lengths = tally(*rounds)
        counts, pools_counts = Counts(rows, lengths), schedule.sums_counts and not prices.charges.plain
        if detailed or not pools_counts:
            each = self._filled(each, counts, schedule.times(rounds, counts, prices.with_ends))
            if prices.charges.plain:  # Plain decoding should score exactly 1, whatever the rounding.
                each[..., _TOTALS] = baseline_ms[..., None]
            each[..., AT["speedup_sum"]] = baseline_ms / each[..., AT["total_ms"]]
        if pools_counts:
            sums = self._filled(pooled, Counts(total, lengths), prices.with_ends.times(Counts(total, lengths)))
            request_ms = prices.total_ms(counts) + prefill_ms
            sums[0, :, AT["speedup_sum"]] = (baseline_ms / request_ms).cumsum(0)[-1]  # A ladder adds in this order too.
        else:
            sums, request_ms = pool(each)[None], each[..., AT["total_ms"]]
        return np.concatenate([sums, each]) if detailed else sums, request_ms.T

    def score(self, policy: Setting, watch: "Watch | None" = None, detailed: bool = False) -> Scored:
        """Replay and price one setting under every profile. An estimate is the mean over its draws."""
        job, draws = self.job, list[tuple[np.ndarray, ...]]()
        if detailed and not job.replays_again(policy):
            self.replayers(policy)[0].keeps_drafts = True
        first_rounds = self.rounds(policy)
        if not job.profiles:  # Only the watcher wants the rounds.
            sums, request_ms = np.zeros((1, 0, job.sum_count)), np.zeros((0, len(self.row_group)))
        else:
            indices: list[int | None] = [*range(len(job.profiles))] if traits(policy).asks_costs else [None]
            for draw, replayer in enumerate(self.replayers(policy)):
                parts = []
                for index in indices:
                    rounds = self.rounds(policy, index or 0, replayer) if draw or index else first_rounds
                    schedule = job.schedule_of(policy, index or 0, draw)
                    parts.append(self._priced(rounds, replayer, schedule, job.prices(policy, index), detailed))
                draws.append(parts[0] if len(parts) == 1 else tuple(np.concatenate(each, -2) for each in zip(*parts)))
            sums, request_ms = self._over_draws(policy, draws, first_rounds) if job.fit else draws[0]
        if watch:
            watch(self, policy, first_rounds, sums[1:])
        return Scored(sums[:1], request_ms[None].astype(np.float32))

    def _over_draws(
        self, policy: Setting, draws: list[tuple[np.ndarray, ...]], rounds: Rounds
    ) -> tuple[np.ndarray, ...]:
        """Return the mean of an estimate's draws. The sums are followed by each draw's total time."""
        sums, request_ms = zip(*draws)
        totals = np.stack([draw[..., AT["total_ms"]] for draw in sums] * (DRAWS // len(draws)), axis=-1)
        mean = np.mean(sums, axis=0)
        if is_replayed(policy):
            further = self.job.fit.error(policy, rounds.log) if isinstance(self.job.fit, Shift) else 0
            below, above = np.add(model_error(self.job.header, rounds.log), further)
            mean[..., AT["least_ms"]] -= below * mean[..., AT["total_ms"]]
            mean[..., AT["most_ms"]] += above * mean[..., AT["total_ms"]]
        return np.concatenate([mean, totals], axis=-1), np.mean(request_ms, axis=0)

    def score_ladder(self, grid: LadderGrid, by_request: bool) -> Scored:
        prices, ladder = self.job.prices(grid.first), grid.ladder
        table = self._replayer.table._replace(prompt_tokens=self._replayer.prompt_tokens)
        key = ladder.values, traits(grid.first).signals
        if key not in self._ladder_values:
            self._ladder_values[key] = ladder.values(**{name: self._replayer.signal(name)[0] for name in key[1]})
        _, pooled, baseline_ms, prefill_ms = self._base(self._replayer, prices)
        pricing = LadderPrices(prices.total, baseline_ms, prefill_ms)
        groups, speedup_sums, request_ms = replay_grid(table, self._ladder_values[key], grid, pricing, by_request)
        sums = np.empty((len(grid.rows), *pooled.shape[1:]))
        for indices, counts in groups:
            sums[indices] = self._filled(pooled, counts, prices.with_ends.times(counts))
        sums[..., AT["speedup_sum"]] = speedup_sums
        return Scored(sums, request_ms)


# A watcher is given the scorer of a row group, a setting, its rounds there under the first profile and in the first
# draw, and each request's sums if those were asked for. It is called on any thread, and perhaps more than once.
Watch = Callable[[Scorer, Setting, Rounds, np.ndarray], None]


def scorers(job: Job, row_groups: Iterable[RowGroup | Callable[[], RowGroup]], first: int = 0) -> Iterator[Scorer]:
    """Yield a scorer for each row group from index `first` on. Give each one any setting that replays in order."""
    scorer = None
    for index, row_group in enumerate(row_groups, first):
        yield (scorer := Scorer(job, row_group() if callable(row_group) else row_group, index, scorer))


def count_mixes(job: Job, trace: Trace, settings: Collection[Setting]) -> None:
    """Give the job each setting's mix, if it prices batches and the trace has several row groups.

    A setting that fails here is passed over: it fails again when it is scored, and is dealt with there.
    """
    if not isinstance(job.schedule, Batched) or trace.row_group_count == 1:
        return
    independent = [setting for setting in settings if not job.in_order(setting)]
    for together in [independent, *([setting] for setting in settings if job.in_order(setting))]:
        by_spec: dict[str, dict[tuple[int, int], np.ndarray]] = {setting.spec: {} for setting in together}
        for scorer in scorers(job, trace.row_groups(job.columns_for(together)) if together else ()):
            for setting in (setting for setting in together if setting.spec in by_spec):
                mixes = by_spec.pop(setting.spec)
                with contextlib.suppress(Unanswerable, Retrace):
                    for draw, replayer in enumerate(scorer.replayers(setting)):
                        for index in range(len(job.profiles) if traits(setting).asks_costs else 1):
                            key, mix = (index, draw), mix_of(scorer.rounds(setting, index, replayer))
                            mixes[key] = add_summaries(mixes[key], mix) if key in mixes else mix
                    by_spec[setting.spec] = mixes
        job.mixes |= by_spec
