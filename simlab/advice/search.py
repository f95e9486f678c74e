"""The search behind `recommend`: candidates, their scores, one choice, and the flags for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from simlab.advice.next_step import next_step
from simlab.advice.verdicts import Answer, on_form, on_longest, on_trace, on_unsure_rival
from simlab.core.errors import SimlabError, Unanswerable
from simlab.core.metrics import SPEEDUPS
from simlab.core.notes import Note
from simlab.drafters.base import Drafter
from simlab.drafters.specs import RECORDED, DrafterChoice, drafter_for, spec_of
from simlab.engines.base import Drafting, Engine, engine_caveats
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import Conditions
from simlab.policies import Setting
from simlab.policies.builtin.tree import usual_trees
from simlab.policies.specs import parse_grid
from simlab.simulation.choice import NEVER, Candidate, Choice, Verdict, choose
from simlab.simulation.options import Options
from simlab.simulation.statistics.resampling import Resampler, widen
from simlab.simulation.sums import AT, figures, with_prefill_added
from simlab.simulation.sweeps.caveats import pricing_caveats
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.results import caveats_of
from simlab.simulation.sweeps.running import score_trace
from simlab.simulation.sweeps.workers import workers
from simlab.traces import Trace
from simlab.traces.trace import chat_keys

_LONGEST = 16  # No longer draft is searched.
_TIE_WITHIN = 0.02  # A setting this close to the best is a near-tie, however sure the difference is.
_MOST_TIES = 8
PLAIN_SPEC = "static:k=0"


@dataclass
class Recommendation(Answer):
    """The best setting that an engine can run, with its speedup and the flags to paste."""

    engine: str
    speculate: bool
    policy: str
    speedup: float
    speedup_low: float  # The range allows for the profile's times, and for the choice of prompts.
    speedup_high: float
    fidelity: str
    settings: str
    reason: str
    near_ties: list[dict[str, Any]]
    notes: list[Note] = field(default_factory=list)
    by_batch_size: list[dict[str, Any]] = field(default_factory=list)
    schedule_settings: str | None = None  # These flags give the engine a length for each batch size.
    drafter: str | None = None  # This --drafter, such as a head's width, replays `policy` as the engine runs it.
    by_load: list[dict[str, Any]] = field(default_factory=list)  # It has a row for each concurrency or rate.
    speedup_with_prefill: float | None = None  # The choice rests on this. It is None if the profile has no prefill.
    by_drafter: list[dict[str, Any]] = field(default_factory=list)  # Several drafters have a row each, the best first.
    verdict: Verdict = "loses"
    next_step: str | None = None  # Where the verdict is open, this command measures what would close it.

    def add_schedule(self, schedule: tuple[str, str] | None) -> None:
        """Take in the engine's settings for a length at each batch size, with their caveat, if it has such a mode."""
        if schedule:
            self.schedule_settings = schedule[0]
            self.notes.append(Note("schedule-untimed", schedule[1], self.engine))


class DrafterForm(NamedTuple):
    """One form of a drafter, such as a head at one width, with what the engine needs to run it."""

    asked: str  # This is the drafter that the user named.
    choice: DrafterChoice
    drafting: Drafting


@dataclass(frozen=True)
class Question:
    """What `recommend` was asked. `sklearn` says whether transformers will find scikit-learn."""

    engine: Engine
    trace: Trace
    profile: Profile
    options: Options
    sklearn: bool
    refused: dict[str, SimlabError]  # The engine cannot run these of the drafters that were named.


def _longest(drafter: Drafter) -> int:
    return min(drafter.traits.depth or _LONGEST, _LONGEST)


class Evidence:
    """The scores of the settings that an engine can run, for one form of the drafter. Each subclass is one scorer.

    A candidate's key is its setting's spec, and its speedup is that of whole requests, with their prefill. Making one
    raises `Unanswerable` if the trace answers no setting.
    """

    job: Job
    settings: dict[str, Setting]
    candidates: list[Candidate]

    def __init__(self, question: Question, form: DrafterForm) -> None:
        self.engine, self.form, self.drafting, self._sklearn = question.engine, form, form.drafting, question.sklearn
        self.options = replace(question.options, drafter=form.choice)

    def runnable_settings(self, drafter: Drafter) -> list[Setting]:
        """Return plain decoding, and then every setting that the engine can run."""
        engine, traits = self.engine, drafter.traits
        grid = parse_grid(engine.search_space(self.drafting, _longest(drafter), self._sklearn))
        if only := traits.engine_length:
            grid = [type(one)(**one.values | {key: only}) for one in grid for key in ("k", "max") if key in one.values]
        return parse_grid([PLAIN_SPEC, grid, usual_trees(traits.trees or ()) if engine.grows_trees else []])

    def drafting_for(self, spec: str) -> Drafting:
        """Return what the engine needs to run this setting as it was scored."""
        return self.drafting

    def is_longest(self, best: Candidate) -> bool:
        """Say whether no longer draft was tried. A block's width and an n-gram drafter's options are no such limit."""
        drafter, values = self.job.drafter, self.settings[best.key].values
        length = self.drafting.length or values.get("k") or values.get("max")
        has_fixed_length = drafter.cost.width or (drafter.traits.engine_length and not drafter.cost.passes)
        fills_budget = _longest(drafter) + 1 >= (self.job.header.max_new_tokens or np.inf)
        return length == _longest(drafter) and not has_fixed_length and not fills_budget

    def speedup(self, candidate: Candidate) -> float:
        """Return the speedup to report, which counts the prefill only if the user has asked for that."""
        return candidate.speedup

    def beats(self, best: Candidate, other: Candidate) -> bool:
        """Return whether the best is faster than the other beyond noise. With no evidence on noise, any lead counts."""
        return True

    def interval(self, best: Candidate) -> tuple[float, float]:
        """Return the range of the candidate's speedup, widened by its 95% interval over prompts."""
        raise NotImplementedError

    def fidelity(self, best: Candidate) -> str:
        raise NotImplementedError

    def reason(self, choice: Choice, low: float) -> str:
        raise NotImplementedError

    def notes(self, best: Candidate) -> list[Note]:
        raise NotImplementedError

    def conditions(self, best: Candidate) -> Conditions:
        """Return the conditions at which a measurement would settle the candidate's worth."""
        return self.job.conditions


class Replayed(Evidence):
    """Scores each setting by replaying it at one batch size."""

    def __init__(self, question: Question, form: DrafterForm) -> None:
        super().__init__(question, form)
        engine, trace, profile, options = self.engine, question.trace, question.profile, self.options
        runnable = self.runnable_settings(drafter_for(trace.header, form.choice))
        with workers() as pool:
            scores = score_trace(trace, runnable, [profile], options, pool, by_request=True, skip=True)
        answered = [setting for row, setting in enumerate(scores.policies) if row and row not in scores.refused]
        if not answered:
            raise Unanswerable(scores.refused[1])
        self.job, self.settings = scores.job, {setting.spec: setting for setting in engine.preferred(answered)}
        self._scores = scores
        rows = [row for row, setting in enumerate(scores.policies) if setting.spec in self.settings]
        self._places = {scores.policies[row].spec: place for place, row in enumerate(rows)}
        sums, modelled = scores.sums[rows, 0], [self.job.is_modelled(scores.policies[row]) for row in rows]
        self._figures = figures(sums, modelled, with_prefill=options.with_prefill)
        self._plain_prefill_ms = scores.sums[0, 0, AT["prefill_ms"]]
        whole = figures(sums if options.with_prefill else with_prefill_added(sums), modelled, with_prefill=True)
        ranges = zip(*(whole[name].tolist() for name in SPEEDUPS))
        self.candidates = [
            Candidate(spec, speedup, low, high, margin=0 if drafted else NEVER)
            for spec, (speedup, low, high), drafted in zip(self._places, ranges, whole["drafted"])
        ]
        assert scores.request_ms is not None
        self._resampler = Resampler(len(trace), options.seed, prompts=chat_keys(trace))
        self._plain_ms, *self._totals_ms = self._resampler.totals(scores.request_ms[[0, *rows], 0]).T

    def _figures_of(self, candidate: Candidate) -> dict[str, Any]:
        return {name: values[self._places[candidate.key]].item() for name, values in self._figures.items()}

    def speedup(self, candidate: Candidate) -> float:
        return self._figures_of(candidate)["speedup"]

    def beats(self, best: Candidate, other: Candidate) -> bool:
        best_ms, other_ms = (self._totals_ms[self._places[candidate.key]] for candidate in (best, other))
        return not self._resampler.ratio(other_ms, best_ms).low <= 1  # One prompt gives NaN, and so no ties.

    def interval(self, best: Candidate) -> tuple[float, float]:
        sampled = self._resampler.ratio(self._plain_ms, self._totals_ms[self._places[best.key]])
        totals = self._figures_of(best)
        _, low, high = widen(sampled, totals["speedup_low"] / sampled.value, totals["speedup_high"] / sampled.value)
        return np.fmin(low, totals["speedup_low"]), np.fmax(high, totals["speedup_high"])  # One prompt gives NaN.

    def fidelity(self, best: Candidate) -> str:
        return self._figures_of(best)["fidelity"]

    def reason(self, choice: Choice, low: float) -> str:
        totals = self._figures_of(choice.best)
        if self.options.with_prefill:  # The reason speaks of decoding and of the prompts apart.
            totals["baseline_ms"] -= self._plain_prefill_ms
            totals["total_ms"] -= totals["prefill_ms"]
        return on_trace(choice, self.engine.name, len(self.candidates), low, totals, self._plain_prefill_ms)

    def notes(self, best: Candidate) -> list[Note]:
        """Return the notes, of which that on untimed passes speaks of this setting alone."""
        longest, setting = self._figures_of(best)["longest_drafted"], self.settings[best.key]
        notes = [note for note in caveats_of(self._scores) if note.code != "untimed"]
        return notes + pricing_caveats(self.job, [setting], 0, longest, with_prompts=best.assured <= 1)


_Evidence = TypeVar("_Evidence", bound=Evidence)


def _leader(evidence: Evidence, place: int) -> Candidate:
    """Return a form of the drafter as one candidate, at the figures of its best setting."""
    return choose(evidence.candidates).best._replace(key=place)


def _ranked(scored: Sequence[Evidence]) -> Iterator[Evidence]:
    """Yield the forms in the order in which they would be chosen."""
    left = [_leader(evidence, place) for place, evidence in enumerate(scored)]
    while left:
        left.remove(best := choose(left).best)
        yield scored[best.key]


def _ranking(scored: Sequence[Evidence], refused: dict[str, SimlabError], has_prefill: bool) -> list[dict[str, Any]]:
    """Return each drafter's best setting, even one that does not pay, and then the drafters that were left out."""
    rows: dict[str, dict[str, Any]] = {}
    for evidence in _ranked(scored):
        best, verdict, *_ = choose(evidence.candidates)
        row = {"drafter": spec_of(evidence.form.choice), "policy": best.key, "speedup": evidence.speedup(best)}
        row |= {"speedup_with_prefill": best.speedup if has_prefill else None, "verdict": verdict, "left_out": None}
        rows.setdefault(evidence.form.asked, row)
    blank = dict.fromkeys(next(iter(rows.values())))
    left_out = [blank | {"drafter": name, "left_out": str(why)} for name, why in refused.items() if name not in rows]
    return [*rows.values(), *left_out]


def none_runs(refused: dict[str, SimlabError]) -> SimlabError:
    """Return the refusal for a question in which every drafter was refused."""
    if len(refused) == 1:
        return next(iter(refused.values()))
    reasons = "".join(f"\n{name}: {refusal}" for name, refusal in refused.items())
    return SimlabError(f"There is no setting for any of these drafters.{reasons}")


def search(
    question: Question, forms: list[DrafterForm], score: Callable[[Question, DrafterForm], _Evidence]
) -> tuple[Recommendation, _Evidence]:
    """Find the best setting over all the forms of the drafters. Return it, with the evidence on its form."""
    scored, refusals, refused = [], [], dict(question.refused)
    for form in forms:
        try:
            scored.append(score(question, form))
        except SimlabError as refusal:
            refusals.append((form.asked, refusal))
            refused.setdefault(form.asked, refusal)
    if not scored:
        raise none_runs(refused)
    among_forms = choose([_leader(evidence, place) for place, evidence in enumerate(scored)], tie_within=_TIE_WITHIN)
    evidence = scored[among_forms.best.key]
    asked, spec = evidence.form.asked, spec_of(evidence.form.choice)
    siblings = [other for other in scored if other.form.asked == asked]
    choice, engine = choose(evidence.candidates, tie_within=_TIE_WITHIN, beats=evidence.beats), evidence.engine
    best, widths = choice.best, {other.job.drafter.cost.width for other in siblings} - {0}
    low, high = evidence.interval(best) if choice.pays else (1.0, 1.0)
    ties = [{"policy": tie.key, "speedup": evidence.speedup(tie)} for tie in choice.ties]
    for rival in (scored[tie.key] for tie in among_forms.ties if tie.speedup > 1):
        leader = choose(rival.candidates).best
        ties.append({"policy": leader.key, "speedup": rival.speedup(leader), "drafter": spec_of(rival.form.choice)})
    notes = engine_caveats(engine, evidence.drafting, question.profile)
    notes += [
        Note("form-left-out", f"A form of the drafter was left out. {why}") for name, why in refusals if name == asked
    ]
    ranking = _ranking(scored, refused, question.profile.has_prefill)
    reason = evidence.reason(choice, low) + on_form(spec, engine.name, len(siblings), len(widths), len(ranking))
    flags, step = engine.do_not_speculate, None
    if choice.verdict == "open":
        trial = engine.settings(evidence.settings[best.key], evidence.drafting_for(best.key))
        step = next_step(evidence.conditions(best), evidence.drafting, trial)
        reason += f" The command below measures them. {step.then}"
    if choice.pays:
        flags = engine.settings(evidence.settings[best.key], evidence.drafting_for(best.key))
        if choice.fastest.speedup > (1 + _TIE_WITHIN) * best.speedup:
            reason += on_unsure_rival(choice.fastest)
        elif evidence.is_longest(best):
            reason += on_longest(question.trace, evidence.job.drafter, _longest(evidence.job.drafter))
    recommendation = Recommendation(
        engine=engine.name,
        speculate=choice.pays,
        policy=best.key if choice.pays else PLAIN_SPEC,
        speedup=evidence.speedup(best) if choice.pays else 1.0,
        speedup_low=float(low),
        speedup_high=float(high),
        fidelity=evidence.fidelity(best),
        settings=flags,
        reason=reason,
        near_ties=sorted(ties, key=lambda tie: -tie["speedup"])[:_MOST_TIES] if choice.pays else [],
        notes=notes + evidence.notes(best),
        drafter=None if spec == RECORDED else spec,
        by_drafter=ranking if len(ranking) > 1 else [],
        verdict=choice.verdict,
        next_step=step.command if step else None,
    )
    if question.profile.has_prefill:
        recommendation.speedup_with_prefill = best.speedup if choice.pays else 1.0
    return recommendation, evidence
