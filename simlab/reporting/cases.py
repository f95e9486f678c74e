"""An experiment's comparisons, one for each trace and profile, under the names that its tables use."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from simlab.core.notes import Note, distinct
from simlab.hardware.profile import Profile, short_name
from simlab.reporting.experiment import Entry, Experiment
from simlab.reporting.screening import screened
from simlab.reporting.summaries import MOST_SETTINGS, Summaries
from simlab.reporting.user_code import check_results, data_files
from simlab.simulation.options import Options
from simlab.simulation.pairing import fingerprints, paired, profiles_for, side_of
from simlab.simulation.statistics.comparison import Comparison, comparison_of
from simlab.simulation.statistics.entrants import Entrants, entrants, setting_named
from simlab.simulation.sweeps.job import Job, in_replay_order
from simlab.simulation.sweeps.sweep import differing_outputs
from simlab.traces import Trace, load_trace

_OF_FIGURES = ("show_request", "show_policy", "concurrency", "rate")  # A case passes these keys to its figures.


@dataclass
class Case:
    entry: Entry
    given: Trace  # The comparison may have replayed its requests in another order.
    comparison: Comparison
    summaries: Summaries  # They summarise the comparison's rounds. The cases of one entry share them.
    dataset: str
    target: str  # This names the model and its machine.
    drafter: str  # This tells apart the cases that share a data set and a target.
    title: str  # It is unique within the report.
    model: str  # This and the next name the two parts of `target`.
    machine: str
    slug: str = ""  # This names the case's folder and its part of the page.
    voiding: list[Note] = field(default_factory=list)  # These notes void its figures or its ranking.
    data_files: list[Path] = field(default_factory=list)  # The user's policies and drafter read these.
    show_request: str | None = None
    show_policy: str | None = None
    concurrency: list[int] | None = None
    rate: list[float] | None = None
    load_notes: list[Note] = field(default_factory=list)  # These are the caveats of its figures under load.

    @property
    def notes(self) -> list[Note]:
        return distinct([*self.comparison.notes, *self.load_notes])


def _trace_names(traces: list[Trace]) -> list[str]:
    """Return each trace's name, with its place in the experiment if another trace has that name too."""
    uses = Counter(name for name, _ in {(trace.name, trace.path) for trace in traces})
    return [trace.name if uses[trace.name] == 1 else f"{trace.name} #{place}" for place, trace in enumerate(traces, 1)]


def _described(trace: Trace, name: str) -> str:
    """Name a trace by its models if it is just called "trace", as the recording of `tune` is."""
    models = " with ".join(filter(None, map(short_name, (trace.header.target, trace.header.drafter))))
    return models if name == "trace" and models else name


def _datasets(traces: list[Trace], names: list[str], prompts: list[int]) -> list[str]:
    """Return each trace's column in the main table. Traces of the same prompts share one, under a neutral name."""
    columns: dict[int, str] = {}
    for mark in dict.fromkeys(prompts):
        members = [index for index, other in enumerate(prompts) if other == mark]
        choices = [traces[index].header.get("prompts") for index in members]
        if len({names[index] for index in members}) == 1:
            choices.append(names[members[0]])
        choices += ["Shared prompts", f"Shared prompts #{len(columns) + 1}"]
        columns[mark] = next(str(name) for name in choices if name and str(name) not in columns.values())
    return [columns[mark] for mark in prompts]


def _how_run(comparison: Comparison) -> str:
    """Return the words that follow a machine's name. Cases that differ in them are not rivals."""
    size, job = comparison.options.batch_size, Job(comparison.trace.header, comparison.options)
    return f", batch size {size}" if size > 1 else ", two devices" if job.schedule.overlaps else ""


def _target(entry: Entry, comparison: Comparison, machine: str, profiles: int) -> str:
    model = entry.target or short_name(comparison.trace.header.target)
    named = model if entry.target and profiles == 1 else " on ".join(filter(None, (model, machine)))
    return named + _how_run(comparison)


def _tell_apart(cases: list[Case]) -> None:
    cells = Counter((case.dataset, case.target, case.drafter) for case in cases)
    titles = Counter(case.title for case in cases)
    for number, case in enumerate(cases, 1):
        plain = f"{case.comparison.trace.name} on {case.comparison.profile.name}"
        case.slug = f"{number}-{re.sub(r'[^A-Za-z0-9.]+', '-', plain).strip('-.')[:60]}"
        if titles[case.title] > 1:
            case.title = f"{case.title} ({case.drafter}, #{number})"
        if cells[case.dataset, case.target, case.drafter] > 1:
            case.drafter = f"{case.drafter}, {case.comparison.trace.name} #{number}"


def _part_unlike_rivals(cases: list[Case], names: list[str], marks: dict[str, tuple[int, int]]) -> None:
    """Give cases that share a target and a data set, but not the same outputs, a data set each."""
    firsts: dict[tuple[str, str], dict[int, str]] = {}
    for case, name in zip(cases, names):
        outputs = firsts.setdefault((case.target, case.dataset), {})
        if outputs.setdefault(marks[name][1], name) != next(iter(outputs.values())):
            case.dataset = f"{case.dataset}, outputs of {outputs[marks[name][1]]}"


class _OpenedEntry(NamedTuple):
    """What one entry of an experiment asks for, opened and checked."""

    entry: Entry
    given: Trace
    ordered: Trace  # Its requests are in the order of replay.
    profiles: list[Profile]
    options: Options
    entered: Entrants
    shown: dict[str, Any]  # These are the values of `_OF_FIGURES`.
    data_files: list[Path]  # The user's code has read these so far.


def _plan(experiment: Experiment, entry: Entry) -> _OpenedEntry:
    settings = experiment.settings_of(entry)
    given, shown = load_trace(entry.path), {key: settings.pop(key, None) for key in _OF_FIGURES}
    profiles = profiles_for(given.header, *(settings.pop(key, None) for key in ("hardware", "draft_ms", "target_ms")))
    policies, with_usual = settings.pop("policies", None), settings.pop("with_usual", False)
    grids = settings.pop("grids", "usual")
    options = Options(seed=experiment.seed, **settings)
    if shown["show_request"] is not None:
        given.find(shown["show_request"])
    with data_files() as files:
        entered = entrants(ordered := in_replay_order(given, options), policies, options, with_usual, grids)
        if shown["show_policy"] is not None:
            setting_named(shown["show_policy"], entered.settings, ordered, options)
    return _OpenedEntry(entry, given, ordered, profiles, options, entered, shown, files)


def run_cases(experiment: Experiment) -> tuple[list[Case], list[Note]]:
    """Run the comparisons. Return the cases, and the caveats on setting them side by side."""
    plans = [_plan(experiment, entry) for entry in experiment.traces]  # Mistakes show before the long work starts.
    traces = [plan.given for plan in plans]
    names = _trace_names(traces)
    marks = {name: fingerprints(trace) if len(plans) > 1 else (0, 0) for name, trace in zip(names, traces)}
    datasets, notes = _datasets(traces, names, [marks[name][0] for name in names]), differing_outputs(marks)
    cases: list[Case] = []
    case_names: list[str] = []
    sides = [side_of(plan.given, marks[name][1], [plan.options.drafter]) for plan, name in zip(plans, names)]
    pricings, unranked = paired(sides, [plan.profiles for plan in plans])
    for plan, name, dataset, priced in zip(plans, names, datasets, pricings):
        entry, summaries = plan.entry, Summaries(plan.given, plan.ordered, plan.options)
        entered = plan.entered
        if not experiment.full:
            with data_files() as files:
                entered = screened(plan.ordered, entered, [one.profile for one in priced], plan.options)
            plan.data_files.extend(files)
        watch = summaries.watch if len(entered.settings) <= MOST_SETTINGS else None
        for index, (profile, machine, shared) in enumerate(priced):
            with data_files() as files:
                comparison = comparison_of(plan.ordered, entered, profile, plan.options, watch)
            if entry.results and index < len(entry.results):
                check_results(comparison, entry.results[index])
            case_names.append(name)
            cases.append(
                Case(
                    entry,
                    plan.given,
                    comparison,
                    summaries,
                    dataset=entry.dataset or dataset,
                    target=_target(entry, comparison, machine, len(priced)),
                    drafter=str(entry.label or plan.options.drafter or short_name(plan.given.header.drafter) or name),
                    title=f"{_described(plan.given, name)} on {profile.name}{_how_run(comparison)}",
                    model=entry.target or short_name(plan.given.header.target),
                    machine=machine + _how_run(comparison),
                    voiding=[*comparison.voiding, *filter(None, [shared])],
                    data_files=sorted({*plan.data_files, *files}),
                    **plan.shown,
                )
            )
    _part_unlike_rivals(cases, case_names, marks)
    _tell_apart(cases)
    return cases, notes + unranked
