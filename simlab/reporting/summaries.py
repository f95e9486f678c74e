"""Each setting's rounds on each group of prompts, reduced to a few counts, and their time at any batch size.

The explorer offers many profiles, groups and batch sizes. Most settings run the same rounds under all of them, so they
are replayed once, and priced from these counts. `Batched.times` gives each request's time; the sum over the requests
has a closed form, which is in `_expected_counts`.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from simlab.compiling import njit
from simlab.hardware.pricing import charges_for
from simlab.policies import Setting, Static
from simlab.policies.traits import traits
from simlab.replaying import rounds as r
from simlab.replaying.replayer import is_interpreted
from simlab.replaying.rounds import ACCEPTED, DRAFTED, PASSES, SHORTEST, START, leaves_backlog
from simlab.schedules.batched import Batched
from simlab.schedules.sequential import Sequential
from simlab.sweeps.job import Decoding, Job
from simlab.sweeps.scoring import Scorer
from simlab.sweeps.workers import workers
from simlab.traces import Trace

# A summary is [groups, these, lengths]. The first two count rounds by the tokens that they drafted and by their passes.
# The others add something up over the rounds of each number of passes.
_BY_DRAFTED, _BY_PASSES, _CONTEXTS, _BACKLOGS, _ACCEPTED, _OPEN = range(6)


class Priced(NamedTuple):
    """Some settings on one group of prompts, at one batch size."""

    plain_ms: np.ndarray  # [profiles], of a token with no speculation
    token_ms: np.ndarray  # [settings, profiles]
    fidelity: np.ndarray  # [settings]
    tokens_per_round: np.ndarray
    longest_drafted: np.ndarray


def can_summarise(decoding: Decoding, setting: Setting) -> bool:
    """Whether each request has the same rounds whatever the other requests, the batch size and the costs."""
    own = traits(setting)
    depends = decoding.in_order(setting) or decoding.drafter.is_log or own.sees_batch or own.asks_costs
    return type(decoding.schedule) in (Sequential, Batched) and not depends


@njit(cache=True, nogil=True, interpreted_us=lambda log, *_: 4 * len(log))
def _summary(
    log: np.ndarray, offsets: np.ndarray, prompt_tokens: np.ndarray, groups: np.ndarray, count: int
) -> np.ndarray:
    longest = 0
    for index in range(len(log)):
        longest = max(longest, log[index, DRAFTED], log[index, PASSES])
    lengths = 4
    while lengths <= longest:  # there are few sizes, so that many settings can be priced together
        lengths *= 2
    summary = np.zeros((count, _OPEN + 1, lengths))
    for request in range(len(groups)):
        group = groups[request]
        for index in range(offsets[request], offsets[request + 1]):
            drafted, accepted, passes = log[index, DRAFTED], log[index, ACCEPTED], log[index, PASSES]
            summary[group, _BY_DRAFTED, drafted] += 1
            summary[group, _BY_PASSES, passes] += 1
            summary[group, _CONTEXTS, passes] += prompt_tokens[request] + log[index, START]
            summary[group, _BACKLOGS, passes] += leaves_backlog(accepted, passes)
            summary[group, _ACCEPTED, passes] += accepted
            summary[group, _OPEN, passes] += log[index, SHORTEST] != drafted
    return summary


def _added(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    shorter, longer = sorted((one, other), key=lambda summary: summary.shape[-1])
    longer[..., : shorter.shape[-1]] += shorter
    return longer


def _expected_counts(summaries: np.ndarray, size: int, ragged: bool) -> np.ndarray:
    """From summaries [settings, kinds, lengths] of one group: what its rounds pay for in batches of this size, in the
    columns of `Prices`. A round shares its step with `size` - 1 that are drawn at random from the group's rounds."""
    by_drafted, by_passes, contexts = (summaries[:, kind] for kind in (_BY_DRAFTED, _BY_PASSES, _CONTEXTS))
    sums, lengths, others = summaries.sum(2), np.arange(summaries.shape[2]), size - 1
    rounds = sums[:, [_BY_DRAFTED]]
    counts = np.zeros((len(summaries), r.N_SCALARS + len(lengths) + 1))

    at_most = (by_passes.cumsum(1) / rounds) ** others  # the chance that no other round has more passes than this
    longer = lengths * np.diff(at_most, axis=1, prepend=0)
    step_passes = lengths * at_most + longer.sum(1, keepdims=True) - longer.cumsum(1)
    step_contexts = (contexts + others * by_passes * sums[:, [_CONTEXTS]] / rounds) / size
    counts[:, r.N_ROUNDS], counts[:, r.N_CONTEXT] = rounds[:, 0], sums[:, _CONTEXTS]
    counts[:, r.N_PASSES] = (step_passes * by_passes).sum(1)
    counts[:, r.N_PASS_CONTEXT] = (step_passes * step_contexts).sum(1)
    counts[:, r.N_BACKLOGS] = rounds[:, 0] * (1 - (1 - sums[:, _BACKLOGS] / rounds[:, 0]) ** size)
    counts[:, r.N_ACCEPTED] = size * sums[:, _ACCEPTED]

    by_width = counts[:, r.N_SCALARS :]
    if ragged:  # a step is verified at its mean length, which lies between two whole ones
        means = (lengths + others * (by_drafted @ lengths)[:, None] / rounds) / size
        rows, below = np.arange(len(counts))[:, None], means.astype(int)
        np.add.at(by_width, (rows, below), by_drafted * (1 - (means - below)))
        np.add.at(by_width, (rows, below + 1), by_drafted * (means - below))
    else:
        by_width[:, :-1] = rounds * np.diff((by_drafted.cumsum(1) / rounds) ** size, axis=1, prepend=0)
    return counts


def _of_row_group(scorer: Scorer, settings: list[Setting], groups: np.ndarray, count: int) -> list[np.ndarray]:
    return [_summary(*scorer.rounds(setting), groups, count) for setting in settings]


def _summarised(trace: Trace, job: Job, settings: list[Setting], groups: np.ndarray) -> dict[int, np.ndarray]:
    """The summary of each setting, by its place in the list."""
    by_path: dict[bool, list[int]] = defaultdict(list)
    for place, setting in enumerate(settings):
        by_path[is_interpreted(setting, job.drafter, job.options)].append(place)
    found: dict[int, np.ndarray] = {}
    count, first = int(groups.max()) + 1, 0
    with workers() as pool:
        shares = [
            (slow, own[turn :: pool.threads]) for slow, own in sorted(by_path.items()) for turn in range(pool.threads)
        ]
        for index, row_group in enumerate(trace.row_groups(job.columns_for(settings))):
            own, first = groups[first : first + len(row_group)], first + len(row_group)
            futures = [
                pool.start(
                    slow, _of_row_group, Scorer(job, row_group, index), [settings[at] for at in places], own, count
                )
                for slow, places in shares
            ]
            for (_, places), future in zip(shares, futures):
                for place, summary in zip(places, future.result()):
                    found[place] = _added(found[place], summary) if index else summary
    return found


class Summaries:
    """Of settings that `can_summarise` allows. `groups` has each request's, as a number from 0 on."""

    def __init__(self, trace: Trace, job: Job, settings: list[Setting], groups: np.ndarray) -> None:
        settings = [*settings, Static(k=0)]  # its rounds are the tokens, and its time is the baseline
        summaries, alike = _summarised(trace, job, settings, groups), defaultdict(list)
        for place, summary in summaries.items():
            alike[charges_for(job.drafter, settings[place]), summary.shape[-1]].append(place)
        # Settings that pay the same costs and have summaries of one size are priced together.
        self._blocks = [(settings[own[0]], own, np.stack([summaries[at] for at in own])) for own in alike.values()]
        self._modelled = np.array([job.is_modelled(setting) for setting in settings])
        parts = trace.row_groups(trace.header.form.request_columns)
        self._groups, self._prompt_tokens = groups, np.concatenate([part["prompt"].sizes for part in parts])

    def priced(self, job: Job, group: int | None) -> Priced:
        """Every setting on one group, or with None on all, under the job's profiles and at its batch size."""
        options, count = job.options, len(self._modelled)
        prompt_tokens = self._prompt_tokens if group is None else self._prompt_tokens[self._groups == group]
        total_ms, (rounds, open_rounds, longest) = np.zeros((count, len(job.profiles))), np.zeros((3, count))
        for setting, places, block in self._blocks:
            own, prices = block.sum(1) if group is None else block[:, group], job.prices(setting)
            counts = _expected_counts(own, options.batch_size, options.verification == "ragged")[:, : len(prices.total)]
            total_ms[places] = counts @ prices.total[: counts.shape[1]]
            if options.with_prefill:
                total_ms[places] += np.sum(prices.prefill_ms(prompt_tokens), (0, 1))
            rounds[places], open_rounds[places] = counts[:, r.N_ROUNDS], own[:, _OPEN].sum(1)
            longest[places] = ((own[:, _BY_DRAFTED] > 0) * np.arange(own.shape[2])).max(1)
        tokens, fidelity = rounds[-1], np.where(self._modelled, "estimated", np.where(open_rounds, "bounded", "exact"))
        return Priced(total_ms[-1] / tokens, total_ms[:-1] / tokens, fidelity[:-1], tokens / rounds[:-1], longest[:-1])
