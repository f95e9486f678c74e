"""The `Job`, which holds what all the row groups of one trace are replayed and priced under."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from simlab.core.errors import SimlabError, Unanswerable
from simlab.core.notes import Note
from simlab.drafters.base import Drafter
from simlab.drafters.specs import drafter_for
from simlab.drafters.trees import drafter_under
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import Conditions
from simlab.policies import Setting
from simlab.policies.builtin.tree import trees_among
from simlab.policies.fitting import needs_fit
from simlab.policies.traits import NEEDS_LOAD, is_plain, is_replayed, traits
from simlab.simulation.named_devices import with_drafter_of
from simlab.simulation.options import Options
from simlab.simulation.picking import Picking, pick_refusal, picked_prices
from simlab.simulation.prices import Charges, Prices, charges_for
from simlab.simulation.replaying import loop
from simlab.simulation.replaying.binding import classes_to_compile
from simlab.simulation.replaying.imputation import DRAWS, LogModel, fit_log
from simlab.simulation.replaying.replayer import Replayer, can_compile, round_rule_of
from simlab.simulation.replaying.shifting import Shift, fit_shift, shift_refusal
from simlab.simulation.replaying.stacking import compiles, kernels_of
from simlab.simulation.schedules import Batched, Schedule, schedule_for
from simlab.simulation.sums import SUMS
from simlab.traces import Header, RowGroup, Trace, TraceLike, load_trace


def drafter_as_run(header: Header, options: Options) -> tuple[Drafter, list[Note]]:
    """Return the options' drafter as their engine runs it, with a note if that differs from the one asked for."""
    if (engine := options.named_engine) is None:
        return drafter_for(header, options.drafter), []
    # The engine's rule replaces any that the trace has for its default.
    asked = drafter_for(header.model_copy(update={"rounds_as": None}), options.drafter)
    drafter = engine.as_run(asked)
    engine.check_drafter(drafter)
    if drafter == asked:
        return asked, []
    text = f"{engine.name} cannot run {asked.spec}, so these figures are for its own {drafter.spec}."
    return drafter, [Note("drafter-replaced", text, asked.spec)]


class Job:
    """The drafter, the schedule and the prices that some options stand for, on a trace with this header.

    A job that prices nothing needs no `profiles`. One that does takes its context's length from the `trace`.
    """

    steps_batches = False  # If true, all the drafts of a step are available together, as under `simlab load`.

    def __init__(
        self, header: Header, options: Options, profiles: Sequence[Profile] = (), trace: Trace | None = None
    ) -> None:
        if header.get("rounds_as") and header.get("target_recurrent") and options.schedule == Options.schedule:
            options = replace(options, engine=options.engine or header.get("rounds_as"))  # Its engine adds passes.
        self.header, self.options = header, options
        (self.drafter, self.drafter_notes), self.schedule = drafter_as_run(header, options), schedule_for(options)
        self.profiles = [with_drafter_of(header, profile) for profile in profiles]
        prompt_tokens, output_tokens = trace.mean_context if trace and profiles else (0, 0)
        self.conditions = Conditions(
            options.batch_size,
            (options.context or prompt_tokens) + output_tokens,
            options.engine,
            header.target,
            options.with_prefill or self.steps_batches,
            options.context is not None,
            self.steps_batches,
        )
        self.fit: LogModel | Shift | None = None  # What was never recorded is drawn from this model.
        self.mixes: dict[str, dict[tuple[int, int], np.ndarray]] = {}  # These are by spec, then by profile and draw.
        self.compiled: set[type] = set()  # The loops of these policy classes are worth compiling.
        self._prices: dict[tuple[Charges, int | None, bool], Prices] = {}

    def prepare(self, trace: Trace, settings: Collection[Setting]) -> Self:
        """Get ready to replay these settings: fit a model if one is needed, and choose what to compile."""
        if self.drafter.traits.is_log and any(map(is_replayed, settings)):
            self.fit = fit_log(trace, self.options.seed)
        elif self.options.acceptance is not None and settings:
            self.fit = fit_shift(trace, self.columns_for(()), self.replayer, self.options)
        # A drafter that copies text has to read the prompts as well.
        tokens = trace.rough_tokens(with_prompts=not self.drafter.cost.passes)
        self.expect(settings, tokens * DRAWS if self.fit else tokens)
        return self

    def expect(self, settings: Iterable[Setting], tokens: int) -> None:
        """Choose the policy classes to compile, where each setting is to be replayed over this many tokens."""
        compilable = [setting for setting in settings if can_compile(setting, self.drafter, self.options)]
        self.compiled |= classes_to_compile(compilable, tokens, kernels_of(self.drafter), loop.run)

    def is_compiled(self, setting: Setting) -> bool:
        return type(setting) in self.compiled and can_compile(setting, self.drafter, self.options)

    def replayer(self, row_group: RowGroup) -> Replayer:
        return Replayer(row_group, self.drafter, self.options, self.compiled)

    def refusal(self, setting: Setting) -> str | None:
        """Say why no request could answer the setting, or return None if some could."""
        drafter = drafter_under(self.drafter, setting)
        if traits(setting).shares_budget and not self.steps_batches:
            return NEEDS_LOAD
        if cause := drafter.refusal(setting):
            return cause
        if self.options.acceptance is not None and (cause := shift_refusal(drafter, setting, self.steps_batches)):
            return cause
        if traits(setting).picks and (cause := pick_refusal(drafter, setting, self.options, self.steps_batches)):
            return cause
        if not is_replayed(setting) and not drafter.traits.is_log:
            return "only an imported log has rounds of its own. Choose a policy, such as static:k=5."
        if self.has_own_loop(setting) and round_rule_of(self.header, drafter, self.options).rereads:
            return "it does not allow for the passes in which this recurrent target reads a rejected draft again."
        if needs_fit(setting) and not self.lists_tokens:
            return "it lacks this drafter's tokens from each position, which the policy is fitted to."
        return self.schedule.refusal(drafter, setting)

    def has_own_loop(self, setting: Setting) -> bool:
        """Return whether the setting's rounds are laid out by something other than replay's usual loop."""
        return traits(setting).planned

    @property
    def lists_tokens(self) -> bool:
        """Whether the tokens of a round's draft can be looked up from where it began."""
        return self.drafter.traits.has_tokens and self.drafter.has_table and self.options.acceptance is None

    def check(self, setting: Setting, source: str) -> None:
        if cause := self.refusal(setting):
            raise Unanswerable(f"{source} cannot answer '{setting.spec}': {cause}")

    def columns_for(self, settings: Iterable[Setting], more: Iterable[str] = ()) -> list[str]:
        """Return the columns that replay reads for these settings, and those of `more` signals."""
        settings = list(settings)
        wanted = {name for setting in settings for name in traits(setting).signals}.union(more)
        signals = [name for name in self.drafter.signals if name in wanted]
        drafters = [self.drafter, *(drafter_under(self.drafter, tree) for tree in trees_among(settings))]
        return list(dict.fromkeys(column for drafter in drafters for column in drafter.columns(self.header, signals)))

    def in_order(self, setting: Setting) -> bool:
        """Return whether state is carried from request to request, so that row groups must be replayed in order."""
        return self.drafter.remembers or traits(setting).learns

    def replays_again(self, setting: Setting) -> bool:
        """Return whether the setting's rounds can be recomputed later. What a user's code reads may change."""
        return traits(setting).built_in and compiles(self.drafter)

    def is_modelled(self, setting: Setting) -> bool:
        """Return whether a model imputes some part of the setting's rounds that was never recorded."""
        is_what_if = is_replayed(setting) and not is_plain(setting)
        is_guessed = self.header.synthetic or self.drafter.estimates(setting)
        is_guessed |= is_what_if and self.options.acceptance is not None
        return is_guessed or (self.drafter.traits.is_log and (is_what_if or self.header.drafts_assumed))

    @property
    def sum_count(self) -> int:
        """The number of sums that a setting has under one profile."""
        return len(SUMS) + (DRAWS if self.fit else 0)

    def schedule_of(self, setting: Setting, index: int = 0, draw: int = 0) -> Schedule:
        """Return the schedule that times the setting's rounds. A batched one knows the whole trace's mix."""
        if traits(setting).picks:
            return Picking(self.options)
        mixes = self.mixes.get(setting.spec)
        return Batched(self.options, mixes[index, draw]) if mixes else self.schedule

    def prices(self, setting: Setting, index: int | None = None) -> Prices:
        """Return what the setting pays under every profile, or under just the one with this index."""
        key = charges_for(self.drafter, setting), index, traits(setting).picks
        if key not in self._prices:
            profiles = self.profiles if index is None else [self.profiles[index]]
            if key[2]:
                self._prices[key] = picked_prices(self.drafter, setting, profiles, self.conditions)
            else:
                self._prices[key] = Prices(profiles, key[0], self.conditions)
        return self._prices[key]


def in_replay_order(trace: TraceLike, options: Options) -> Trace:
    """Return the trace, with its requests in the order that the options ask for."""
    return load_trace(trace).shuffled(options.seed) if options.shuffle else load_trace(trace)


def check_costs(setting: Setting, profile: Profile | None) -> None:
    if traits(setting).asks_costs and profile is None:
        raise SimlabError(f"'{setting.spec}' asks for costs. Give --hardware, or --draft-ms and --target-ms.")


def unpriced_job(trace: Trace, setting: Setting, profile: Profile | None, options: Options) -> Job:
    """Return a job whose times are not wanted, after checking the setting. Only costs need a `profile`."""
    job = Job(trace.header, options, [profile or Profile(target_ms=1.0)], trace)
    job.check(setting, trace.source)
    check_costs(setting, profile)
    return job
