"""The ways of ordering the drafter's and the target's work: one request at a time, a batch, or two devices."""

from collections.abc import Iterator
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from simlab.core.compiling import njit
from simlab.core.errors import SimlabError
from simlab.core.registry import Registry
from simlab.drafters.base import Drafter
from simlab.drafters.table import MATCHED, DraftTable
from simlab.policies import Policy, Setting
from simlab.policies.traits import fixed_length, traits
from simlab.simulation.counts import (
    DRAFTED,
    LOG_COLUMNS,
    OPEN,
    PASSES,
    Costs,
    Counts,
    Rounds,
    Steps,
    in_batch,
    log_round,
    summarise,
)
from simlab.simulation.options import Options
from simlab.simulation.prices import Prices, Times
from simlab.simulation.replaying.replayer import Replayer


class LiveDecoder(Protocol):
    """The loops that the live decoder offers a schedule. Each yields the `simlab.Round`s of one request."""

    def sequential(self, policy: Policy, /) -> Iterator[Any]: ...

    def two_devices(self, k: int, /) -> Iterator[Any]: ...


class Schedule:
    """An ordering of the drafter's and the target's work. A subclass has a `name`, and `times` or `turn_times`."""

    name: ClassVar[str]
    sums_counts: ClassVar[bool] = False  # If true, the total time is the sum of what each round costs alone.
    overlaps: ClassVar[bool] = False  # If true, drafter and target work at once, and the class defines `turn_times`.
    in_engines: ClassVar[bool] = False  # If true, the engines that `recommend` knows can run this schedule.

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def under(cls, options: Options) -> "Schedule":
        """Return the schedule for these options, or refuse options that it cannot run with."""
        if options.batch_size > 1:
            raise SimlabError(f"--schedule {cls.name} runs one request at a time. Leave out --batch-size.")
        return cls(options)

    def refusal(self, drafter: Drafter, setting: Setting) -> str | None:
        """Say why the schedule cannot run this drafter under this setting, or return None if it can."""
        return None

    def rounds(self, replayer: Replayer, setting: Setting, costs: Costs | None) -> Rounds:
        return replayer.rounds(setting, costs)

    def times(self, rounds: Rounds, counts: Counts, prices: Prices) -> Times:
        """Return each request's times, from its rounds in order or from their counts."""
        return Times(*(np.add.reduceat(turns_ms, rounds.offsets[:-1]) for turns_ms in self.turn_times(rounds, prices)))

    def turn_times(self, rounds: Rounds, prices: Prices) -> Times:
        """Return the times of each round, where they do not follow from its counts alone."""
        raise NotImplementedError

    def overshoot_tokens(self, policy: Policy) -> int:
        """Return how many tokens past the budget the drafts may run."""
        return 0

    def decode(self, decoder: LiveDecoder, policy: Policy) -> Iterator[Any]:
        """Yield the rounds of one live request."""
        raise SimlabError(f"The schedule '{self.name}' cannot run live.")


def mix_of(rounds: Rounds) -> np.ndarray:
    """Return the summary of all the rounds in two rows: with open drafts at their longest, and at their shortest."""
    rows = np.zeros(len(rounds.prompt_tokens), np.int64)
    longest = summarise(*rounds, rows, 1, False)
    return np.concatenate([longest, summarise(*rounds, rows, 1, True) if longest[:, OPEN].any() else longest])


class Batched(Schedule):
    """A schedule in which requests decode together, in a batch that is always full and never stops for a prefill.

    `mix` is the `mix_of` the whole trace. Without it, the given rounds are taken to be the whole trace.
    """

    name = "batched"
    in_engines = True

    def __init__(self, options: Options, mix: np.ndarray | None = None) -> None:
        super().__init__(options)
        self.mix = mix

    def refusal(self, drafter: Drafter, setting: Setting) -> str | None:
        if traits(setting).planned:
            return "it plans each request alone, which bounds nothing in a batch. Leave out --batch-size."
        return None

    def times(self, rounds: Rounds, counts: Counts, prices: Prices) -> Times:
        """Return each request's times. `prices` must be those at this batch size."""
        size, ragged = self.options.batch_size, self.options.is_ragged
        mix, requests = mix_of(rounds) if self.mix is None else self.mix, np.arange(len(rounds.prompt_tokens))

        def priced(shortest: bool) -> Times:
            summary = summarise(*rounds, requests, len(requests), shortest)
            return prices.times(in_batch(summary, mix[[int(shortest)]], size, ragged))

        times = priced(False)
        if not mix[0, OPEN].any():
            return times
        ends_ms = times.total_ms, priced(True).total_ms
        return times._replace(least_ms=np.minimum(*ends_ms), most_ms=np.maximum(*ends_ms))


class Sequential(Schedule):
    name = "sequential"
    sums_counts = True
    in_engines = True

    @classmethod
    def under(cls, options: Options) -> Schedule:
        return Batched(options) if options.batch_size > 1 else cls(options)

    def times(self, rounds: Rounds, counts: Counts, prices: Prices) -> Times:
        return prices.times(counts)

    def decode(self, decoder: LiveDecoder, policy: Policy) -> Iterator[Any]:
        return decoder.sequential(policy)


@njit(cache=True, nogil=True, interprets=True)
def _turns(table: DraftTable, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the log and its offsets. A turn's DRAFTED are the pending tokens that it verifies; its PASSES are k."""
    log, edges = np.empty((len(table.entries), LOG_COLUMNS), np.int32), np.zeros(len(table.offsets), np.int64)
    count = 0
    for request in range(len(table.offsets) - 1):
        base, size = table.offsets[request], table.offsets[request + 1] - table.offsets[request]
        start = pending = 0
        while start < size:
            matched = table.entries[base + start, MATCHED]
            accepted = min(matched, pending)
            log_round(log, count, start, pending, accepted, k, min(accepted + 1, size - start), pending, pending)
            count += 1
            start += accepted + 1
            pending = max(k - 1, 0) if matched > pending else 0
        edges[request + 1] = count
    return log[:count], edges


class TwoDevices(Schedule):
    name = "async"
    overlaps = True

    def refusal(self, drafter: Drafter, setting: Setting) -> str | None:
        if self.options.engine:
            return f"{self.options.engine} does not draft on a second device. Leave out --engine, or --schedule."
        if fixed_length(setting) is None or not drafter.traits.right_by_position:
            return "--schedule async runs the policy 'static' with an autoregressive drafter."
        return None

    def rounds(self, replayer: Replayer, setting: Setting, costs: Costs | None) -> Rounds:
        log, edges = _turns(replayer.table, fixed_length(setting))
        return Rounds(log, edges, replayer.prompt_tokens)

    def turn_times(self, rounds: Rounds, prices: Prices) -> Times:
        """Price each turn as the slower device's time plus the overhead. The drafter never stops to catch up."""
        log, contexts = rounds.log, rounds.contexts
        drafter_ms = log[:, PASSES, None] * prices.pass_ms(contexts)
        verify_ms = prices.step_times(Steps(log[:, DRAFTED], 0, contexts)).verify_ms
        total_ms = np.maximum(drafter_ms, verify_ms) + prices.overhead_ms
        return Times(total_ms, drafter_ms, verify_ms, total_ms, total_ms)

    def overshoot_tokens(self, policy: Policy) -> int:
        return 2 * (fixed_length(policy) or 0)

    def decode(self, decoder: LiveDecoder, policy: Policy) -> Iterator[Any]:
        k = fixed_length(policy)
        return decoder.two_devices(k) if k else decoder.sequential(policy)


SCHEDULES: Registry[type[Schedule]] = Registry("schedule", {cls.name: cls for cls in (Sequential, TwoDevices)})
_ScheduleClass = TypeVar("_ScheduleClass", bound=type[Schedule])


def register_schedule(cls: _ScheduleClass) -> _ScheduleClass:
    """Let `schedule=` and `--schedule` name this class. Use this function as a decorator."""
    SCHEDULES.add(cls.name, cls)
    return cls


def schedule_for(options: Options) -> Schedule:
    return SCHEDULES.named(options.schedule).under(options)
