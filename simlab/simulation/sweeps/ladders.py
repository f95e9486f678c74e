"""The search for settings of a sweep that can share a walk (`replaying.ladder`), where that saves time."""

from collections.abc import Iterator

import numpy as np

from simlab.policies import Setting
from simlab.policies.base import Ladder, Rung
from simlab.policies.traits import traits
from simlab.simulation.counts import N_SCALARS
from simlab.simulation.replaying.ladder import LadderGrid
from simlab.simulation.sweeps.job import Job
from simlab.traces import Trace

_FEWEST_SETTINGS = 16  # Fewer settings than this are replayed one by one.
_MOST_CAPS = 32
_MOST_COUNTS = 2**17  # One grid has at most this many counts in all its cells, which bounds its memory.
# Work is counted in output tokens times settings. A sweep with less is not worth compiling the ladder for.
_LEAST_WORK = 20_000_000
_CALL_WORK = 20_000  # One replay costs this much, however short its row group is.


def _rung_of(job: Job, setting: Setting) -> Rung | None:
    rung = setting._rung if traits(setting).built_in and job.is_compiled(setting) else None
    # The usual loop refuses a policy that would bias sampled output, and says where.
    is_biased = rung and rung.ladder.drops and job.drafter.traits.sampled
    return None if is_biased else rung


def _grids(settings: dict[int, Setting], ladder: Ladder, by_cap: dict[int, dict[float, int]]) -> Iterator[LadderGrid]:
    """Yield the grids of one ladder. `by_cap` has the rows of its settings, by cap and then by threshold."""
    alike: dict[tuple[float, ...], list[int]] = {}
    for cap in sorted(by_cap):
        alike.setdefault(tuple(sorted(by_cap[cap])), []).append(cap)
    for all_thresholds, all_caps in alike.items():
        for caps in (all_caps[low : low + _MOST_CAPS] for low in range(0, len(all_caps), _MOST_CAPS)):
            size = _MOST_COUNTS // (len(caps) * (N_SCALARS + caps[-1]))
            for thresholds in (all_thresholds[low : low + size] for low in range(0, len(all_thresholds), size)):
                rows = [by_cap[cap][threshold] for threshold in thresholds for cap in caps]
                if len(rows) >= _FEWEST_SETTINGS:
                    yield LadderGrid(settings[rows[0]], ladder, np.array(thresholds, float), np.array(caps), rows)


def ladder_grids(job: Job, settings: dict[int, Setting], trace: Trace) -> list[LadderGrid]:
    """Return the grids among these settings, which are given by their rows."""
    if not (job.drafter.traits.is_draft_model and job.schedule.sums_counts) or job.options.engine or job.fit:
        return []
    by_ladder: dict[tuple[type, Ladder], dict[int, dict[float, int]]] = {}
    for row, setting in settings.items():
        if rung := _rung_of(job, setting):
            by_cap = by_ladder.setdefault((type(setting), rung.ladder), {})
            by_cap.setdefault(vars(setting)["max"], {}).setdefault(rung.threshold, row)
    grids = [grid for (_, ladder), by_cap in by_ladder.items() for grid in _grids(settings, ladder, by_cap)]
    if not grids:
        return []
    work = sum(len(grid.rows) for grid in grids) * (trace.rough_tokens() + trace.row_group_count * _CALL_WORK)
    return grids if work >= _LEAST_WORK else []
