"""The scoring of many settings over all the row groups of a trace, on every core or on a cluster."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simlab.core.errors import Unanswerable
from simlab.core.metrics import measure
from simlab.core.progress import progress_bar
from simlab.hardware.profile import Profile
from simlab.policies import Setting
from simlab.policies.traits import Retrace, prepared
from simlab.simulation.options import Options
from simlab.simulation.sums import SUMS, merge
from simlab.simulation.sweeps.folds import in_folds
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.ladders import LadderGrid, ladder_grids
from simlab.simulation.sweeps.scoring import Scored, Scorer, Watch, count_mixes, scorers
from simlab.simulation.sweeps.workers import Workers
from simlab.traces import RowGroup, Trace

_UNIT_SETTINGS = 512  # A unit of work replays about this many settings on one row group.
_ORDERED_SETTINGS = 32  # A unit that takes all row groups in order has fewer, as each keeps its latest rounds.
_REMEMBERING_SETTINGS = 4  # Under a drafter that remembers, each may hold tens of megabytes.
_LADDER_WEIGHT = 32  # A ladder takes about as long as this many settings.


class ScoreOptions(NamedTuple):
    """The options of `score_trace`, which say what a caller wants beside the pooled sums."""

    by_request: bool = False  # If true, each request's time is kept.
    skip: bool = False  # If true, settings that the trace cannot answer are listed, and raise no error.
    watch: Watch | None = None  # This is shown the rounds of each setting that is replayed alone, and not in a ladder.
    detailed: bool = False  # If true, the watcher gets each request's sums, and row groups hold the groups' names.
    show_progress: bool = False


class Task(NamedTuple):
    rows: list[int]  # These are indices into the sweep's list of settings.
    first: Setting
    grid: LadderGrid | None = None  # A task with several settings replays them as this ladder.


@dataclass
class Scores:
    job: Job
    policies: list[Setting]
    sums: np.ndarray  # Its shape is [settings, profiles, columns].
    request_ms: np.ndarray | None = None  # If it was asked for, its shape is [settings, profiles, requests].
    refused: dict[int, str] = field(default_factory=dict)  # This says why each skipped setting was refused.


def _tasks(job: Job, settings: dict[int, Setting], trace: Trace) -> list[Task]:
    grids = ladder_grids(job, settings, trace) if job.profiles else []
    tasks = [Task(grid.rows, grid.first, grid) for grid in grids]
    shared = {row for task in tasks for row in task.rows}
    return tasks + [Task([row], setting) for row, setting in settings.items() if row not in shared]


def _units(tasks: list[Task], at_least: int, size: int) -> list[list[Task]]:
    weight = sum(_LADDER_WEIGHT if task.grid else 1 for task in tasks)
    count = min(len(tasks), max(at_least, -(-weight // size)))
    return [tasks[index::count] for index in range(count)]


def _score_task(scorer: Scorer, task: Task, wanted: ScoreOptions) -> Scored | str | Retrace:
    """Return the task's results, or why the row group cannot answer it, or the `Retrace` that it raised."""
    try:
        if task.grid:
            return scorer.score_ladder(task.grid, wanted.by_request)
        scored = scorer.score(task.first, wanted.watch, wanted.detailed)
        return scored if wanted.by_request else scored._replace(request_ms=np.zeros(0))
    except Retrace as event:
        return event
    except Unanswerable as error:
        if not wanted.skip:
            raise
        return str(error)


def _score_unit(
    job: Job,
    row_groups: list[RowGroup | Callable[[], RowGroup]],
    first: int,
    unit: list[Task],
    wanted: ScoreOptions,
    ended: threading.Event | None,
) -> list[list[Any]]:
    """Return each task's results on consecutive row groups, from index `first` up to the first failure."""
    results: list[list[Any]] = [[] for _ in unit]
    for scorer in scorers(job, row_groups, first):
        for task, so_far in zip(unit, results):
            if ended and ended.is_set():
                return results
            if not so_far or isinstance(so_far[-1], Scored):
                so_far.append(_score_task(scorer, task, wanted))
    return results


def _score_pass(
    trace: Trace, scores: Scores, settings: dict[int, Setting], pool: Workers, wanted: ScoreOptions
) -> dict[int, Setting]:
    """Fill in these rows of the scores. Return the settings that raised `Retrace`, with their traits updated."""
    job, row_groups = scores.job, trace.row_group_count
    by_path: dict[tuple[bool, bool], list[Task]] = {}
    for task in _tasks(job, settings, trace):
        by_path.setdefault((not job.is_compiled(task.first), job.in_order(task.first)), []).append(task)
    independent: list[tuple[bool, list[Task]]] = []  # These units take one row group at a time.
    ordered: list[tuple[bool, list[Task]]] = []  # These take all the row groups in order.
    for (interpreted, in_order), tasks in sorted(by_path.items()):
        if in_order:
            size = _REMEMBERING_SETTINGS if job.drafter.remembers else _ORDERED_SETTINGS
            ordered += [(interpreted, unit) for unit in _units(tasks, pool.threads, size)]
        else:
            at_least = -(-pool.threads // row_groups)
            independent += [(interpreted, unit) for unit in _units(tasks, at_least, _UNIT_SETTINGS)]
    columns, filled = job.columns_for(settings.values()), dict.fromkeys(settings, 0)
    if wanted.detailed:
        columns.append("group")
    again: dict[int, Setting] = {}
    scores.sums[list(settings)] = 0
    count_mixes(job, trace, settings.values())

    def gather(unit: list[Task], future: Any) -> None:
        for task, result in ((task, result) for task, results in zip(unit, future.result()) for result in results):
            row = task.rows[0]
            if isinstance(result, Retrace):
                again[row] = result.allowed_for(again.get(row, settings[row]))
            elif isinstance(result, str):
                scores.refused.update({row: scores.refused.get(row, result) for row in task.rows})
            else:
                sums = scores.sums[task.rows]
                merge(sums, result.sums)
                scores.sums[task.rows] = sums
                if scores.request_ms is not None:
                    size = result.request_ms.shape[-1]
                    scores.request_ms[task.rows, :, filled[row] : filled[row] + size] = result.request_ms
                    filled[row] += size
        if pool.meanwhile:  # This waits for a first result: until then a worker is importing numba, and needs the GIL.
            pool.meanwhile()

    # Results are added in the order of the row groups, so that they do not depend on the workers.
    pending: deque[tuple[list[Task], Any]] = deque()
    # Local units hold no data as they wait, so enough are queued to last while this thread does other work.
    ahead = 32 if pool.ended else 4
    stretches = [(range(index, index + 1), independent) for index in range(row_groups) if independent]
    stretches += [(range(row_groups), [unit]) for unit in ordered]
    with progress_bar(trace.name, len(stretches), wanted.show_progress and len(stretches) > 32) as advance:
        for indices, units in stretches:
            readers = [partial(trace.row_group, index, columns) for index in indices]
            stretch = readers if pool.ended else [read() for read in readers]  # A cluster may lack the file.
            for interpreted, unit in units:
                arguments = (job, stretch, indices[0], unit, wanted, pool.ended)
                pending.append((unit, pool.start(interpreted, _score_unit, *arguments)))
                if len(pending) > ahead * pool.threads:
                    gather(*pending.popleft())
            advance(1)
        while pending:
            gather(*pending.popleft())
    return again


def score_trace(
    trace: Trace, policies: Iterable[Setting], profiles: list[Profile], options: Options, pool: Workers, **asked: Any
) -> Scores:
    """Replay and price each setting on the whole trace. Every replay and sweep runs through here.

    `asked` are the fields of `ScoreOptions`.
    """
    wanted, job = ScoreOptions(**asked), Job(trace.header, options, profiles, trace)
    settings = prepared(in_folds(policies, trace, options))
    refused: dict[int, str] = {}

    def answerable(numbered: dict[int, Setting]) -> dict[int, Setting]:
        for row, setting in numbered.items():
            settings[row] = setting
            try:
                job.check(setting, trace.source)
            except Unanswerable as error:
                if not wanted.skip:
                    raise
                refused[row] = str(error)
        return {row: setting for row, setting in numbered.items() if row not in refused}

    waiting = answerable(dict(enumerate(settings)))
    job.prepare(trace, waiting.values())
    scores = Scores(job, settings, np.zeros((len(settings), len(profiles), job.sum_count)), refused=refused)
    if wanted.by_request:
        scores.request_ms = np.zeros((len(settings), len(profiles), len(trace)), np.float32)
    while waiting:
        waiting = answerable(_score_pass(trace, scores, waiting, pool, wanted))
    return scores


def sequential_speedups(trace: Trace, scores: Scores, profiles: list[Profile], pool: Workers) -> np.ndarray:
    """Return the speedups [profiles, settings] that the scored settings have on one device, without those refused."""
    settings = [setting for row, setting in enumerate(scores.policies) if row not in scores.refused]
    options = replace(scores.job.options, schedule=Options.schedule)
    serial = score_trace(trace, settings, profiles, options, pool, skip=True)
    serial.sums[list(serial.refused)] = np.nan
    return measure("speedup", dict(zip(SUMS, serial.sums.T)))
