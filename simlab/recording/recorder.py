"""Records Hugging Face models: it checks the options, and lays out the traces and the journal that they give."""

import contextlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded, is_stream, reserve, tagged
from simlab.core.limits import MAX_BATCH_SIZE, MAX_DRAFT_TOKENS, check_range
from simlab.core.notes import notify
from simlab.core.prompts import Prompts
from simlab.recording import inputs
from simlab.recording.drafters import Setup, drafter_models
from simlab.recording.drafters.base import BlockSizes, DraftSettings, as_block_sizes
from simlab.recording.journal import Journal, destination
from simlab.recording.local_stages import LocalRecording
from simlab.recording.models.model import Model, ModelLike, as_model
from simlab.recording.models.readout import FunctionLike, as_function
from simlab.recording.models.sampling import Sampling
from simlab.recording.plan import Drafters, Plan, named_drafters, shard_of, trace_paths
from simlab.recording.workload import Workload, takes_workload
from simlab.traces import Trace, TraceLike
from simlab.traces.earlier import earlier_trace
from simlab.traces.tree_shape import Trees, parse_trees


def _setups(
    given: inputs.Inputs,
    models: dict[str, Model | None],
    variants: list[DraftSettings],
    sampling: Sampling,
    rule: str | None,
) -> dict[str, Setup]:
    """Return a Setup for each trace, by its name. All the drafters sample, or else none does, so that they compare."""
    setups: dict[str, Setup] = {}
    for name, model in models.items():
        each = [Setup(given.vocabulary, model, settings, sampling, rule) for settings in variants]
        tags = [setup.drafter.variant if setup.drafter else "" for setup in each]
        setups |= (
            {f"{name}-{tag}".strip("-"): setup for tag, setup in zip(tags, each)}
            if len({*tags}) > 1
            else {name: each[0]}
        )
    if len(variants) != 1 and len(setups) <= len(models):
        raise SimlabError("Several unmask thresholds need a block drafter: Fast-dLLM v2 or a masked language model.")
    if len({setup.sampling.samples_drafts for setup in setups.values()}) > 1:
        cause = next(
            setup.drafter.greedy_because for setup in setups.values() if setup.drafter and setup.drafter.greedy_because
        )
        notify("all-draft-greedily", f"Every drafter drafts greedily, so that they compare, as {cause}.")
        return _setups(given, models, variants, sampling, "greedy")
    return setups


def _headers(setups: dict[str, Setup], shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    headers = {}
    for name, setup in setups.items():
        fields = {key: value for key, value in setup.header_fields().items() if key not in inputs.TARGET_KEYS} | shared
        headers[name] = (
            fields | {"draft_sampling": setup.sampling.draft_sampling} if fields.get("temperature") else fields
        )
    return headers


_Layout = tuple[dict[str, Any], dict[str, str]]  # A journal has the settings that a later run must share, and stages.


def _one_drafter(setups: dict[str, Setup], headers: dict[str, dict[str, Any]], models: list[Model]) -> _Layout:
    """Lay out a journal that resumes only under the same settings. A Model that was passed in keeps its own dtype."""
    dtypes = " and ".join(dict.fromkeys(model.dtype for model in models))
    stages = {
        name: f"drafts {setup.drafter.variant if setup.drafter else ''}".strip() for name, setup in setups.items()
    }
    return next(iter(headers.values())) | {"dtype": dtypes}, stages


def _several_drafters(setups: dict[str, Setup], headers: dict[str, dict[str, Any]], shared: dict[str, Any]) -> _Layout:
    """Lay out a journal in which the target's work and each drafter's stay good if a drafter is added or left out."""
    stages = {}
    for name, setup in setups.items():
        key = json.dumps([headers[name], setup.drafter and setup.drafter.model.dtype])
        stages[name] = f"drafts {name} {zlib.crc32(key.encode()):08x}"
    first = next(iter(setups.values()))
    return shared | asdict(first.sampling) | {"dtype": first.target.dtype, "draft_sampling": None}, stages


@public
@guarded()
@takes_workload
def record_thresholds(
    target: ModelLike | None,
    drafter: Drafters = None,
    prompts: Prompts | None = None,
    *,
    out: PathLike | None = None,
    completions: TraceLike | None = None,
    depth: int = 32,
    dtype: str = "auto",
    device: str = "auto",
    batch_size: int = 16,
    draft_sampling: str | None = None,
    keep_top: int = 0,
    draft_logits: FunctionLike = None,
    signals: FunctionLike = None,
    block_size: BlockSizes = None,
    sub_block_size: int = 8,
    unmask_thresholds: Sequence[float] = (0.05,),
    trees: Trees = (),
    shard: str | None = None,
    progress: bool = False,
    **options: Any,
) -> list[Trace]:
    """Record Hugging Face models: a trace for each drafter and each unmask threshold, from one run of the target.

    `drafter` may be a list, or a dictionary by name, and `out` is then a folder. With one drafter and several
    thresholds, each is added to the name of `out`.

    `draft_logits(logits)` returns the logits to draft from. `signals(hidden)` returns named tensors, which policies
    read as signals, from the hidden state that gave each drafted token. It also gets `logits` and `tokens` if it has
    parameters of those names. Each gets float32 tensors with a row for each token, and must treat the rows alike and
    apart. `signals` is first called on made-up values, to learn its names.
    """
    check_range("--depth", depth, 1, MAX_DRAFT_TOKENS)
    check_range("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    workload = Workload(**options)
    functions = as_function(draft_logits, "--draft-logits"), as_function(signals, "--signals")
    variants = [
        DraftSettings(keep_top, as_block_sizes(block_size), sub_block_size, threshold, parse_trees(trees), *functions)
        for threshold in dict.fromkeys(unmask_thresholds)
    ]
    if not variants:
        raise SimlabError("Give at least one unmask threshold.")
    target_model, named = None if target is None else as_model(target, dtype, device), named_drafters(drafter)
    models: dict[str, Model | None] = {**drafter_models(drafter, dtype, device)} or {
        "": None if drafter is None else as_model(drafter, dtype, device)
    }
    given = inputs.inputs_of(prompts, completions, target_model, [*filter(None, models.values())], workload)
    sampling, draft_sampling = given.sampling(workload), draft_sampling or given.draft_sampling
    setups = _setups(given, models, variants, sampling, draft_sampling)
    if completions is not None and any(setup.sampling.samples_drafts for setup in setups.values()):
        given.vocabulary = given.sampled_by(target_model, dtype, device)
        setups = _setups(given, models, variants, sampling, draft_sampling)
    first = next(iter(setups.values()))

    shared = {"target": given.target, "eos": given.eos, "max_new_tokens": given.max_new_tokens, **given.origin}
    shared["depth"] = depth if first.drafter else None
    if shard is not None:
        given.items, part = shard_of(given.items, shard)
        shared |= part
    headers = _headers(setups, shared)
    plan = Plan(given.max_new_tokens, depth, given.eos, first.sampling, batch_size)
    everything = [given.vocabulary, *filter(None, models.values())]
    settings, stages = (
        _several_drafters(setups, headers, shared) if named else _one_drafter(setups, headers, everything)
    )
    # Nothing shows that a function, or weights in memory, are the same in a later call. So their work is not kept.
    resumes = not any(functions) and all(model.in_memory is None for model in everything)
    finals = trace_paths(out, setups) if named else {}
    anchor = Path(out, "recording.parquet") if named and out is not None else out
    with destination(anchor, resumes) as (path, folder), contextlib.ExitStack() as held:
        finals = finals or {name: tagged(path, name) if name else path for name in setups}
        reserve(*finals.values())
        for final in finals.values() if len(finals) > 1 else ():
            earlier_trace(final)
        journal = held.enter_context(Journal(folder, settings))
        recording, traces = LocalRecording(given, setups, plan, journal, progress), {}
        stream = recording.in_turn(stages, completions is None, [target, drafter, *named.values()])
        for name, overflow in held.enter_context(contextlib.closing(stream)):
            if overflow:
                can_rescue = out is not None and not is_stream(path) and completions is None
                raise recording.rescue(headers[name], tagged(path, "outputs"), overflow) if can_rescue else overflow
            source = str(finals[name]) if out is not None else name if named else finals[name].name
            traces[name] = recording.trace(headers[name], stages[name], source)
            if out is not None:
                traces[name].save(finals[name], keep_old=True)
        journal.discard()
    return [traces[name] for name in setups]
