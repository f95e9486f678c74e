"""Records with torch: first the target, then each drafter, with only one of them in memory where possible."""

import contextlib
import json
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded, is_stream, reserve, tagged
from simlab.core.limits import MAX_BATCH_SIZE, MAX_DRAFT_TOKENS, MAX_REQUEST_TOKENS, check_range
from simlab.core.notes import notify
from simlab.core.progress import progress_bar
from simlab.core.prompts import Prompts
from simlab.core.tokens import TemplateArguments, text_pieces, token_texts
from simlab.recording import inputs
from simlab.recording.drafters import Setup
from simlab.recording.drafters.base import BlockSizes, DraftSettings, ModelDrafter, as_block_sizes
from simlab.recording.journal import Journal, destination
from simlab.recording.models.devices import PassTooLarge, free_memory
from simlab.recording.models.model import Model, ModelLike, as_model, batched_kernels, drafter_models, versions
from simlab.recording.models.readout import FunctionLike, as_function
from simlab.recording.models.sampling import Overflow, Sampling
from simlab.recording.outputs import generate_outputs, score_outputs
from simlab.recording.plan import Drafters, Item, Plan, drafted_ids, named_drafters, shard_of, trace_paths, turn_by_turn
from simlab.traces import Trace, TraceLike
from simlab.traces.earlier import earlier_trace
from simlab.traces.tree_shape import Trees, parse_trees

_SCORED_TOGETHER = 16  # The target's distributions along this many outputs are tested together, and then stored.


def _facts_of(stage: str) -> str:
    """Name the journal's file that says how the drafter of this stage was loaded."""
    return "drafter" + stage.removeprefix("drafts")


class _Recording:
    """The stages of one recording. Each skips the requests that the journal already holds."""

    def __init__(
        self, given: inputs.Inputs, setups: dict[str, Setup], plan: Plan, journal: Journal, show: bool
    ) -> None:
        self.given, self.setups, self.plan, self.journal, self.show = given, setups, plan, journal, show

    @contextlib.contextmanager
    def _loaded(self, target: Model) -> Iterator[None]:
        self.journal.write("target", {"dtype": target.loaded_dtype, "device": target.device})
        with batched_kernels(target):
            yield

    def _run(
        self, stage: str, items: list[Item], model: Model, role: str, work: Callable[[list[Item], Plan], None]
    ) -> None:
        """Do the `work` on the requests that lack this stage. Where memory runs out, go on at half the batch size."""
        left, plan = self.journal.left(stage, items), self.plan
        while left:
            try:
                with model.running(f"recording the {role}", "leave out the longest prompts"):
                    work(left, plan)
                return
            except PassTooLarge:
                if plan.batch_size == 1:
                    raise
            plan = replace(plan, batch_size=plan.batch_size // 2)
            notify(
                "smaller-batches",
                f"The {role} ran out of memory, so it goes on at --batch-size {plan.batch_size}.",
                role,
                "info",
            )
            free_memory(model.device)
            left = [item for item in left if not self.journal.has(stage, item)]

    def outputs(self, target: Model) -> None:
        def work(left: list[Item], plan: Plan) -> None:
            with (
                self._loaded(target),
                torch.inference_mode(),
                progress_bar("Target", len(left) * plan.max_new_tokens, self.show) as advance,
            ):
                for item, output, support in generate_outputs(target, left, plan, advance):
                    if support:
                        self.journal.write_support(item, support)
                    self.journal.write("output", output, item)

        def complete(items: list[Item]) -> list[Item]:
            for item in items:
                item.key  # noqa: B018 (This fixes the key before the output is known.)
                self.check_length(item)
            self._run("output", items, target, "target", work)
            for item in items:
                item.output = self.journal.read("output", item)
            return items

        self.given.items = turn_by_turn(self.given.items, self.given.encoder, self.plan.eos, complete)

    def supports(self, target: Model) -> None:
        """Store the target's distribution along the outputs that lack it, as sampled drafts are coupled to it."""
        left = [item for item in self.given.items if not self.journal.has_support(item)]
        if not left:
            return
        with (
            target.running("reading the outputs with the target", "lower --batch-size"),
            self._loaded(target),
            torch.inference_mode(),
            progress_bar("Target", len(left), self.show) as advance,
        ):
            for items in (left[low : low + _SCORED_TOGETHER] for low in range(0, len(left), _SCORED_TOGETHER)):
                for item, support in zip(items, score_outputs(target, items, self.plan)):
                    self.journal.write_support(item, support)
                advance(len(items))

    def check_length(self, item: Item) -> None:
        for setup in self.setups.values():
            runs = (
                not item.output
                or self.plan.sampling.samples_drafts
                or bool(setup.drafter and setup.drafter.needs_target)
            )
            setup.check_length(len(item.prompt) + self.plan.max_new_tokens, item.id, runs)

    def drafts(self, drafter: ModelDrafter, stage: str) -> None:
        def work(left: list[Item], plan: Plan) -> None:
            with (
                self._loaded(drafter.target) if drafter.needs_target else contextlib.nullcontext(),
                drafter.recording() as facts,
                torch.inference_mode(),
                progress_bar("Drafter", sum(len(item.output) for item in left), self.show) as advance,
            ):
                self.journal.write(_facts_of(stage), facts)
                for item, fields in drafter.record(left, plan, self.journal.read_support):
                    self.journal.write(stage, fields, item)
                    advance(len(item.output))

        self._run(stage, self.given.items, drafter.target if drafter.needs_target else drafter.model, "drafter", work)

    def in_turn(
        self, stages: dict[str, str], generates: bool, passed: list[Any]
    ) -> Generator[tuple[str, Overflow | None], None, None]:
        """Run the target and then each drafter. Yield each drafter's name as it is done, with any overflow.

        A model that the caller `passed` in stays loaded. One that was loaded here is unloaded once its work is done.
        """
        target, drafters = self.given.vocabulary, {name: setup.drafter for name, setup in self.setups.items()}
        heads = {name: drafter for name, drafter in drafters.items() if drafter and drafter.needs_target}
        for item in self.given.items:
            self.check_length(item)
        for head in heads.values():
            head.keep_room()
        with contextlib.ExitStack() as loaded:
            if not any(target is one for one in passed):
                loaded.callback(target.unload)
            for head in list(heads.values())[:1]:  # Weights that do not fit are refused before the target's work.
                head.prepare(self.plan)
            if generates:
                self.outputs(target)
            if self.plan.sampling.samples_drafts:
                self.supports(target)
            for name in [*heads, *(name for name in drafters if name not in heads)]:
                drafter, overflow = drafters[name], None
                if name not in heads:
                    loaded.close()
                try:
                    if drafter:
                        drafter.prepare(self.plan)
                        self.drafts(drafter, stages[name])
                except Overflow as error:
                    overflow = error
                finally:
                    if drafter and not any(drafter.model is one for one in passed):
                        drafter.unload()
                yield name, overflow

    def trace(self, header: dict[str, Any], stage: str, name: str) -> Trace:
        tokenizer, items = self.given.vocabulary.tokenizer, self.given.items
        used: set[int] = set()
        for item in items:
            fields = self.journal.read(stage, item) or {}
            used.update(item.prompt, item.output, drafted_ids(fields))
        loaded = None if header["kind"] == "tokens" else self.journal.read(_facts_of(stage))
        drafter = {f"drafter_{key}": value for key, value in (loaded or {}).items()}
        facts = {"versions": versions(), "token_text": token_texts(tokenizer, used)}
        requests = (
            item.fields()
            | {"text": text_pieces(tokenizer, item.prompt, item.output)}
            | (self.journal.read(stage, item) or {})
            for item in items
        )
        return Trace.from_requests(header | (self.journal.read("target") or {}) | drafter | facts, requests, name)

    def rescue(self, header: dict[str, Any], path: Path, error: Overflow) -> Overflow:
        """Save the target's outputs, as a run in another precision cannot resume. Return the error that says so."""
        keys = ("target", "eos", "max_new_tokens", "temperature", "top_p", "top_k", "seed", *self.given.origin)
        plain = {key: header[key] for key in keys if key in header} | {"kind": "tokens"}
        self.trace(plain, "no drafts", str(path)).save(path, keep_old=True)
        self.journal.discard()
        shard = " and --shard" if "shard" in header else ""
        return Overflow(
            f"{error} The target's outputs are kept: give --completions {path} in place of --prompts{shard}."
        )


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


@public
@guarded()
def record_thresholds(
    target: ModelLike | None,
    drafter: Drafters = None,
    prompts: Prompts | None = None,
    *,
    out: PathLike | None = None,
    completions: TraceLike | None = None,
    max_new_tokens: int | None = None,
    depth: int = 32,
    dtype: str = "auto",
    device: str = "auto",
    batch_size: int = 16,
    field: str | None = None,
    template: str | None = None,
    limit: int | None = None,
    chat: bool | None = None,
    chat_template_kwargs: TemplateArguments = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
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
    check_range("--max-new-tokens", 1 if max_new_tokens is None else max_new_tokens, 1, MAX_REQUEST_TOKENS)
    sampling = Sampling(temperature, top_p, top_k, seed)
    functions = as_function(draft_logits, "--draft-logits"), as_function(signals, "--signals")
    variants = [
        DraftSettings(keep_top, as_block_sizes(block_size), sub_block_size, threshold, parse_trees(trees), *functions)
        for threshold in dict.fromkeys(unmask_thresholds)
    ]
    if not variants:
        raise SimlabError("Give at least one unmask threshold.")
    target_model, named = None if target is None else as_model(target, dtype, device), named_drafters(drafter)
    drafters: dict[str, Any] = named or {"": drafter}
    models: dict[str, Model | None] = {**drafter_models(drafter, dtype, device)} or {
        "": None if drafter is None else as_model(drafter, dtype, device)
    }
    reading = {"field": field, "template": template, "limit": limit}
    encoding = {"chat": chat, "chat_template_kwargs": chat_template_kwargs}
    if completions is not None and prompts is None:
        given = inputs.completed(
            completions, target_model, [*filter(None, models.values())], reading, encoding, max_new_tokens
        )
        sampling, draft_sampling = given.sampling(sampling), draft_sampling or given.draft_sampling
    elif target_model is not None and prompts is not None and completions is None:
        given = inputs.to_complete(target_model, prompts, reading, encoding, max_new_tokens)
    else:
        raise SimlabError("Give --target and --prompts, or else --completions, which holds its own prompts.")
    setups = _setups(given, models, variants, sampling, draft_sampling)
    if completions is not None and any(setup.sampling.samples_drafts for setup in setups.values()):
        given.vocabulary = given.sampled_by(target_model, dtype, device)
        setups = _setups(given, models, variants, sampling, draft_sampling)
    first = next(iter(setups.values()))
    sampling = first.sampling

    shared = {"target": given.target, "eos": given.eos, "max_new_tokens": given.max_new_tokens, **given.origin}
    shared["depth"] = depth if first.drafter else None
    if shard is not None:
        given.items, part = shard_of(given.items, shard)
        shared |= part
    headers = _headers(setups, shared)
    plan = Plan(given.max_new_tokens, depth, given.eos, sampling, batch_size)
    # A Model that was passed in keeps its dtype.
    everything = [given.vocabulary, *filter(None, models.values())]
    if named:  # The target's work stays good if a drafter is added or left out, and so does each other drafter's.
        settings = shared | asdict(sampling) | {"dtype": given.vocabulary.dtype, "draft_sampling": None}
        keys = {
            name: json.dumps([headers[name], setup.drafter and setup.drafter.model.dtype])
            for name, setup in setups.items()
        }
        stages = {name: f"drafts {name} {zlib.crc32(key.encode()):08x}" for name, key in keys.items()}
    else:
        settings = next(iter(headers.values())) | {
            "dtype": " and ".join(dict.fromkeys(one.dtype for one in everything))
        }
        stages = {
            name: f"drafts {setup.drafter.variant if setup.drafter else ''}".strip() for name, setup in setups.items()
        }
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
        recording, traces = _Recording(given, setups, plan, journal, progress), {}
        stream = recording.in_turn(stages, completions is None, [target, *drafters.values()])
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
