"""Finds the best setting that one engine can run, and its flags."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from simlab.advice.search import DrafterForm, Question, Recommendation, Replayed, none_runs, search
from simlab.core.errors import SimlabError, public
from simlab.core.files import several
from simlab.core.notes import Note, announce
from simlab.drafters.methods import METHODS
from simlab.drafters.recorded import RecordedDrafter
from simlab.drafters.specs import DrafterChoice, drafter_for, drafter_grid, spec_of
from simlab.engines.base import ENGINES, Engine, drafting_of
from simlab.engines.observed import Pages
from simlab.hardware.profile import ProfileLike, load_profile
from simlab.policies.specs import parse_policy
from simlab.simulation.named_devices import on_device
from simlab.simulation.options import Options
from simlab.simulation.sweeps.job import Job, drafter_as_run, in_replay_order
from simlab.traces import Trace, TraceLike, load_trace


def _choices(
    trace: Trace, engine: Engine, options: Options, grid: list[DrafterChoice]
) -> tuple[list[DrafterChoice], list[Note]]:
    """Return the grid's drafters, in each form that the engine can run, and the caveats."""
    forms: dict[str, DrafterChoice] = {}
    notes: list[Note] = []
    for choice in grid:
        drafter, replaced = drafter_as_run(trace.header, replace(options, drafter=choice))
        if replaced:
            choice, notes = drafter, replaced
        engine_forms: Sequence[DrafterChoice] = engine.forms_of(drafter)
        forms |= {spec_of(form): form for form in engine_forms or [choice]}
    return list(forms.values()), notes


def _forms(
    trace: Trace, engine: Engine, options: Options, model: str | None, method: str | None
) -> tuple[list[DrafterForm], dict[str, SimlabError], list[Note]]:
    """Return the forms of the options' drafters, the refusal of each that the engine cannot run, and the caveats."""
    forms, refused, notes = list[DrafterForm](), dict[str, SimlabError](), list[Note]()
    grids: dict[str, list[DrafterChoice]] = {}
    for given in several(options.drafter) or [None]:
        grid = drafter_grid(given, search=True)
        grids[given if isinstance(given, str) else spec_of(grid[0])] = grid
    for asked, grid in grids.items():
        try:
            choices, replaced = _choices(trace, engine, options, grid)
            draftings = [drafting_of(drafter_for(trace.header, choice), model, method) for choice in choices]
            for drafting in draftings:
                engine.check(drafting)
        except SimlabError as refusal:
            refused[asked] = refusal
            continue
        forms += [DrafterForm(asked, *pair) for pair in zip(choices, draftings)]
        notes += replaced
    if not forms:
        raise none_runs(refused)
    return forms, refused, notes


def _search_batch_sizes(question: Question, forms: list[DrafterForm], cases: list[Options]) -> Recommendation:
    """Return the recommendation for the first batch size, with the best setting at each of the others."""
    forms = [form._replace(drafting=replace(form.drafting, batch_size=cases[-1].batch_size)) for form in forms]
    results = []
    for case in cases:
        result, evidence = search(replace(question, options=case), forms, Replayed)
        results.append(result)
        # One server has one drafter, so the first stands. Only a recorded one may change its form.
        forms = [form for form in forms if form.asked == evidence.form.asked]
        if not isinstance(evidence.job.drafter, RecordedDrafter):
            forms = [evidence.form]
    first = replace(results[0], notes=[note for result in results for note in result.notes])
    if len(cases) > 1:
        first.by_batch_size = [
            {"batch_size": case.batch_size, "policy": result.policy, "speedup": result.speedup}
            | ({"drafter": result.drafter} if result.drafter else {})
            for case, result in zip(cases, results)
        ]
        best = {case.batch_size: parse_policy(result.policy) for case, result in zip(cases, results)}
        first.add_schedule(question.engine.settings_by_batch_size(best, evidence.drafting))
    return first


@public
def recommend(
    trace: TraceLike,
    hardware: ProfileLike | None,
    engine: str,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    batch_size: int | Sequence[int] = 1,
    drafter_model: str | None = None,
    method: str | None = None,
    sklearn: bool | None = None,
    concurrency: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    max_batch: int | None = None,
    prefill_chunk: int | None = None,
    cache_tokens: int | None = None,
    traffic: Pages | None = None,
    **options: Any,
) -> Recommendation:
    """Search what `engine` can run. With several batch sizes, the settings are for the smallest.

    With a `concurrency`, a `rate` or `traffic`, the settings are those that serve it best, as `simlab.load` has it.
    `drafter` may be a list: each is priced at its own cost, `by_drafter` ranks them, and the settings are the best's.
    A drafter's options may be ranges, and those of an n-gram drafter that are not given are searched too.
    `drafter_model` is the name or file to put in the settings. `sklearn` says whether transformers will find
    scikit-learn, which changes its rule; by default, whether it is installed here.
    """
    trace = load_trace(trace)
    profile = load_profile(on_device(hardware, trace.header), draft_ms=draft_ms, target_ms=target_ms)
    cases = [Options(batch_size=n, engine=engine, **options) for n in sorted({*several(batch_size)})]
    if method is not None:
        METHODS.named(method)
    rules = ENGINES.named(engine)
    forms, refused, notes = _forms(trace, rules, cases[0], drafter_model, method)
    trace, job = in_replay_order(trace, cases[0]), Job(trace.header, replace(cases[0], drafter=forms[0].choice))
    if not job.schedule.in_engines:
        raise SimlabError(f"None of these engines runs the {job.schedule.name} schedule.")
    has_sklearn = find_spec("sklearn") is not None if sklearn is None else sklearn
    question = Question(rules, trace, profile, cases[-1], has_sklearn, refused)
    server = {"max_batch": max_batch, "prefill_chunk": prefill_chunk, "cache_tokens": cache_tokens}
    if any(given is not None and several(given) for given in (concurrency, rate, traffic)):
        from simlab.advice.under_load import search_under_load  # These need pandas, which is slow to import.
        from simlab.simulation.serving.loads import loads_of, options_under

        loads = loads_of(profile, concurrency, rate, None, traffic, **server)
        result = search_under_load(replace(question, options=options_under(question.options, loads[0])), forms, loads)
    elif any(given is not None for given in server.values()):
        raise SimlabError("--max-batch, --cache-tokens and --prefill-chunk go with --concurrency or --rate.")
    else:
        result = _search_batch_sizes(question, forms, cases)
    result.notes = announce(notes + result.notes)
    return result
