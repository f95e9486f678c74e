"""Picks a few settings of different kinds to time, by replaying a recording and by running a head."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from simlab.advice.advise import Advice, advice_from
from simlab.advice.tuning.setup import PLAIN, EngineSetup, Finalist, Source, Unrecorded, journaled
from simlab.advice.tuning.timing import TOO_SHORT, Stopwatch
from simlab.core.errors import SimlabError
from simlab.core.progress import progress_bar, while_time_allows
from simlab.drafters.specs import drafter_for
from simlab.engines import shell
from simlab.engines.base import Engine, drafting_of
from simlab.engines.run import Run
from simlab.policies.specs import parse_policy
from simlab.recording.plan import Item
from simlab.simulation.choice import fastest_first
from simlab.simulation.sweeps.as_timed import as_server_times
from simlab.simulation.sweeps.results import fastest_rows

_STACK_MUST_GAIN = 1.01  # A stack must beat the best single drafter by this, as one of so many gains less by luck.
_COLUMNS = ["kind", "drafter", "policy", "speedup", "tokens_per_round", "round_steps", "drafted", "accepted", "source"]
MOST_RUNS = 5  # A head runs at most this many times, beside the plain run.
_FIRST_K = 3
_P_MIN = 0.6  # This lies in the middle of the values that users report to pay.


def replayed(setup: EngineSetup, source: Source, drafters: Sequence[str], policies: Sequence[str]) -> pd.DataFrame:
    """Return a row for each drafter and policy, with the speedups that the setup's timing should show."""
    return as_server_times(source.trace, source.profile, drafters, policies, setup.engine.name, setup.concurrency)


def settings_of(setup: EngineSetup, source: Source, drafter: str, policy: str) -> str:
    """Return the server's flags for a drafter and a policy that were replayed."""
    drafting = drafting_of(drafter_for(source.trace.header, drafter), source.model, None)
    return setup.engine.settings(parse_policy(policy), replace(drafting, batch_size=setup.concurrency))


def best_row(rows: pd.DataFrame) -> Any:
    return rows.iloc[fastest_first(rows["speedup"])[0]]


class Search:
    """Replays every setting that the setup can run. It may leave some out once `enough_s` has passed."""

    def __init__(self, setup: EngineSetup, sources: Sequence[Source], enough_s: float = math.inf) -> None:
        self._setup, self.sources, self._enough_s, self._parts = setup, sources, enough_s, list[pd.DataFrame]()
        self.is_whole = True
        setup.explore(self)

    def has_time(self) -> bool:
        self.is_whole &= time.monotonic() < self._enough_s
        return self.is_whole

    def add(self, kind: str, drafters: Sequence[str], policies: Sequence[str], source: int = 0) -> pd.DataFrame:
        rows = replayed(self._setup, self.sources[source], drafters, policies)
        self._parts.append(rows.assign(kind=kind, source=source)[_COLUMNS])
        return self._parts[-1]

    @property
    def rows(self) -> pd.DataFrame:
        """The replayed settings in the order of their grids, so that the first of equals has the shortest drafts."""
        parts = self._parts or [pd.DataFrame(columns=_COLUMNS)]
        return pd.concat(parts, ignore_index=True).drop_duplicates(["source", "drafter", "policy"])

    @property
    def table(self) -> pd.DataFrame:
        """Every replayed setting, the fastest first."""
        return self.rows.sort_values("speedup", ascending=False, kind="stable")

    def _candidate(self, row: Any) -> Finalist:
        source, drafter, policy = int(row["source"]), row["drafter"], row["policy"]
        settings = settings_of(self._setup, self.sources[source], drafter, policy)
        return Finalist(row["kind"], settings, float(row["speedup"]), drafter, policy, source)

    def finalists(self) -> list[Finalist]:
        """Return the best setting of each kind, so that an error in one kind's times does not decide the choice."""
        if not len(drafting := self.rows.query("drafted > 0")):
            return []
        is_stack = drafting["drafter"].str.contains("+", regex=False)
        drafting = drafting[~is_stack | (drafting["speedup"] > _STACK_MUST_GAIN * drafting["speedup"][~is_stack].max())]
        leaders = fastest_rows(drafting, ["kind"]).sort_values("speedup", ascending=False, kind="stable")
        finalists = (self._candidate(row) for _, row in leaders.iterrows())
        return [one for one in finalists if not self._setup.lacks(one.settings)]

    def runners_up(self, count: int) -> list[Finalist]:
        """Return the next best settings of the fastest drafter. If none drafts, there is no finalist to come after."""
        if not self._parts:
            return []
        drafting = self.table.query("drafted > 0")
        table, first = (drafting, 1) if len(drafting) else (self.table, 0)
        _, same = next(iter(table.groupby(["source", "drafter"], sort=False)))
        return [self._candidate(row) for _, row in same.iloc[first : first + count].iterrows()]


def _run_head(watch: Stopwatch, head: Unrecorded, items: Sequence[Item], k: int, p_min: float) -> Run:
    """Run the head at length `k`, where 0 is plain decoding, and return the totals."""
    setup = watch.setup
    settings = setup.engine.settings_at(k, head.drafting, p_min) if k else PLAIN
    key = [settings, [item.key for item in items]]
    requests = journaled(watch.journal, key, lambda: setup.rounds(settings, items))
    drafted, accepted, ms = np.array([one for request in requests for one in request]).reshape(-1, 3).T
    rounds = int((drafted > 0).sum())
    if not len(ms) or (k and not p_min and not rounds):
        raise SimlabError(TOO_SHORT)
    return Run(
        setup.engine.name,
        settings or "plain decoding",
        rounds,
        int(drafted.sum()),
        int(accepted.sum()) if rounds else 0,
        tuple((accepted > place).sum() / rounds for place in range(int(drafted.max()))),
        token_ms=ms.sum() / (accepted + 1).sum(),
        concurrency=setup.concurrency,
        stated_k=k,
        undrafted_steps=len(ms) - rounds if rounds else 0,
        method=head.drafting.method if rounds else None,
        p_min=p_min if rounds else None,
        requests=len(items),
    )


def fit_head(watch: Stopwatch, head: Unrecorded, items: Sequence[Item], enough_s: float, show: bool) -> Advice:
    """Run the head at a few lengths, and fit its curve.

    Each run is the one that `advise` finds most informative, except the last, which tries any p-min on a longer draft.
    """
    plain, runs, tried = _run_head(watch, head, items, 0, 0), list[Run](), list[tuple[int, float]]()
    longest, advice = head.longest, None
    has_p_min = watch.setup.engine.has_p_min
    with progress_bar("Head", MOST_RUNS, show) as advance:
        for turn in while_time_allows(MOST_RUNS, enough_s):
            trial = (advice.next_run["k"], 0.0) if advice and advice.next_run else (min(_FIRST_K, longest), 0.0)
            is_settled = trial in tried or not 0 < trial[0] <= longest
            if is_settled and not has_p_min:
                advance(MOST_RUNS - len(tried))
                break
            if advice and has_p_min and (turn + 1 == MOST_RUNS or is_settled):
                trial = min(2 * max(advice.best_k or 0, 2), longest), _P_MIN
            run = _run_head(watch, head, items, *trial)
            tried.append(trial)
            if run.speculates:
                runs.append(run)
            if not trial[1] and run.k < min(trial[0], watch.setup.workload.budget - 2):
                longest = run.k  # A block is no wider than it was trained to be.
            advice = advice_from(runs, [plain], longest)
            advance(1)
            if trial[1]:
                advance(MOST_RUNS - len(tried))
                break
    assert advice
    advice.by_setting = advice.by_setting[advice.by_setting["k"] <= longest]
    return advice


def head_finalists(engine: Engine, head: Unrecorded, advice: Advice, ngrams: Finalist | None) -> list[Finalist]:
    """Return the two best fixed lengths, the best with p-min, and the best of those behind n-grams that pay."""
    rows = advice.by_setting.sort_values("speedup", ascending=False)
    rows = rows.assign(p_min=rows["p_min"].fillna(0) if "p_min" in rows else 0)
    is_cut = rows["p_min"] > 0
    kinds = {head.kind: rows[~is_cut].head(2), f"{head.kind}, cut short": rows[is_cut].head(1)}
    finalists = [
        Finalist(kind, engine.settings_at(int(row["k"]), head.drafting, row["p_min"]), float(row["speedup"]))
        for kind, some in kinds.items()
        for _, row in some.iterrows()
    ]
    if engine.stacks and ngrams and (ngrams.estimate or 0) > 1:
        best = max(finalists, key=lambda one: one.estimate or 0)
        (flag, first, *copying), (_, second, *drafting) = shell.split(ngrams.settings), shell.split(best.settings)
        stacked = shell.join([flag, f"{first},{second}", *drafting, *copying])
        finalists.append(Finalist("n-grams, then the head", stacked))
    return finalists
