"""The notes on a replay's settings, and on the trace that they ran on."""

from collections.abc import Iterator

from simlab.core.notes import Note, as_notes
from simlab.hardware.caveats import pairing_caveats, profile_caveats, untimed_parts
from simlab.hardware.passes import UNTIMED_PREFILL
from simlab.policies.base import Setting
from simlab.policies.builtin.tree import trees_among
from simlab.policies.fitting import fit_of, folds_of, is_unfitted
from simlab.policies.traits import traits
from simlab.simulation.options import Options
from simlab.simulation.sweeps.job import Job
from simlab.traces import Header


def _learning_caveats(setting: Setting, options: Options) -> Iterator[Note]:
    name, shuffled = setting.name, f"an order drawn from seed {options.seed}"
    if traits(setting).learns:
        order, step = (shuffled, "") if options.shuffle else ("the trace's order", "--shuffle draws another.")
        yield Note("learns", f"'{name}' learns from request to request. It met them in {order}.", name, step=step)
    if folds := folds_of(setting):
        text = f"'{name}' was fitted {len(folds.policies)} times, and each prompt scored by a fit that left it out."
        yield Note("fitted-in-folds", text, name, "info")
    elif (fit := fit_of(setting)) and fit.prompt_keys is None:
        yield Note("came-fitted", f"'{name}' came fitted. If that was to these prompts, its figures flatter it.", name)
    elif fit and fit.caveat:
        yield Note("fitted-to-these-prompts", fit.caveat, name)
    elif is_unfitted(setting):
        yield Note("unfitted", f"'{name}' has a `fit` hook, but ran as it was given, unfitted.", name)


def _trace_caveats(header: Header) -> Iterator[Note]:
    if header.synthetic:
        text = "This trace is synthetic: a model of acceptance, not a recording."
        yield Note("synthetic-trace", text, severity="void")
    if header.temperature:
        text = "This trace is sampled: its rounds are exact in distribution, not those of one live run."
        yield Note("sampled-trace", text)
    if header.get("retokenised"):
        text = "The completions were tokenised again from text, so the engine's own tokens may have differed."
        yield Note("retokenised", text)


def setting_caveats(job: Job, settings: list[Setting]) -> list[Note]:
    """Return the notes that hold for these settings on this trace, whatever the hardware."""
    drafter, obstacles = job.drafter, {setting.name: traits(setting).obstacle for setting in settings}
    notes = list(job.drafter_notes)
    for name, cause in sorted(obstacles.items()):
        if cause and job.options.compiled:
            text = f"'{name}' runs interpreted, which is slower, as it does not compile: {cause}."
            notes.append(Note("interpreted", text, name, "info"))
    notes += [note for setting in settings for note in _learning_caveats(setting, job.options)]
    notes += [Note("engine-differs", setting._caveat, setting.name) for setting in settings if setting._caveat]
    notes += _trace_caveats(job.header)
    if job.options.acceptance is not None:
        text = (
            "Another acceptance is an estimate: it makes some of the recorded tokens right or wrong, at the same cost."
        )
        notes.append(Note("acceptance-supposed", text))
    if any(traits(setting).planned for setting in settings):
        text = "'oracle' sees the future. It is a bound for policies with its cap, not a policy that can run."
        notes.append(Note("oracle", text, "oracle", "info"))
        if drafter.traits.trees:
            notes.append(Note("oracle-plans-chains", "'oracle' plans chains, so a tree may beat it.", "oracle"))
    if drafter.traits.sampled and trees_among(settings):
        text = "Trees are not sampled as this trace's chains are: they hold the drafter's likeliest tokens."
        notes.append(Note("trees-not-sampled", text))
    return list(dict.fromkeys(notes + as_notes(drafter.caveats(settings), "drafter", drafter.spec)))


def pricing_caveats(
    job: Job, settings: list[Setting], index: int, longest_drafted: int, with_prompts: bool = False
) -> list[Note]:
    """Return the notes on pricing these settings with the job's profile at this index.

    `with_prompts` says that the time to read the prompts bears on the result, whatever the job's options.
    """
    profile, size = job.profiles[index], job.options.batch_size
    differently_priced = [*settings[-1:], *trees_among(settings)]
    all_passes = (job.prices(setting).passes[index] for setting in differently_priced)
    untimed = [part for passes in all_passes for part in untimed_parts(passes, size, longest_drafted)]
    if with_prompts and not profile.has_prefill:
        untimed.append(UNTIMED_PREFILL)
    timed = profile.for_method(job.drafter.method.name)
    return pairing_caveats(job.header.target, job.drafter.traits.model, timed) + profile_caveats(profile, untimed)


def left_out(setting: Setting, refusal: str) -> Note:
    """Return the note for a setting that a sweep passed over."""
    return Note("left-out", f"Left out: {refusal}", setting.name, "info")
