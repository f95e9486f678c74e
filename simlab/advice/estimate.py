"""Estimates what speculation would give before anything has run: from names, or from an acceptance and a profile."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simlab.advice.closed_form import untimed_for
from simlab.advice.curve import Table, frame_of, rows_of
from simlab.advice.next_step import NextStep, next_step
from simlab.advice.published import Expected, Pairing, expected, size_share
from simlab.advice.supposed import Supposition, gain_ends
from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike
from simlab.core.limits import MAX_DRAFT_TOKENS, check_range
from simlab.core.metrics import SPEEDUPS
from simlab.core.notes import Note, announce
from simlab.drafters.methods import DRAFT_MODEL, METHODS, named_method
from simlab.engines import shell
from simlab.engines.base import ENGINES, Drafting, Engine
from simlab.engines.profiling.from_names import (
    NamedDrafter,
    NamedModel,
    find_drafter,
    find_model,
    profile_from_names,
)
from simlab.hardware import catalogue
from simlab.hardware.caveats import pairing_caveats, prefill_caveats, profile_caveats
from simlab.hardware.memory import Memory, memory_of
from simlab.hardware.profile import Profile, ProfileLike, load_profile
from simlab.hardware.shapes import read_shape
from simlab.hardware.shapes.head import TARGET_MTP, has_mtp
from simlab.hardware.target_passes import Conditions
from simlab.simulation.choice import Candidate, Choice, choose
from simlab.simulation.options import Options

if TYPE_CHECKING:
    import pandas as pd

_MOST_REGRET = 0.05  # At its low end, the length that is named may lose this share to the surest one.
_DRAFT_MODELS = 3  # A ranking tries this many of the smallest models that share the target's tokenizer.
_LARGEST_SHARE = 0.25  # A draft model is worth trying if a token uses at most this share of the target's weights.
_LONGEST_CONTEXT = 131_072  # A model whose config states no limit is followed up to this context.
_FEW_BITS = 4.5  # This is a usual quantisation, with its scales.
_RANKED = ("drafter", "method", "best_k", *SPEEDUPS, "verdict", "acceptance_basis")


class Estimated(NamedTuple):
    """An estimate's figures at each length, and the rest of what --json prints."""

    table: Table
    facts: dict[str, Any]

    @property
    def rows(self) -> list[dict[str, Any]]:
        return rows_of(self.table)

    def frame(self) -> "pd.DataFrame":
        frame = frame_of(self.table)
        frame.attrs = self.facts
        return frame


def _table(supposed: Supposition) -> Table:
    table = supposed.curve.table()
    break_even = (table.pop("plain_steps") - 1) / table["k"]
    del table["measured"]
    return table | {"fidelity": np.full(len(break_even), "estimated"), "break_even_acceptance": break_even.clip(0)}


def _choice(table: Table) -> Choice:
    rows = zip(table["k"].tolist(), *(table[name].tolist() for name in SPEEDUPS))
    return choose([Candidate(*row) for row in rows], most_regret=_MOST_REGRET)


def _findings(best: Candidate, verdict: str) -> dict[str, Any]:
    """Return the facts of every estimate. The speedups are those of the length `k`, even where it does not pay."""
    speedups = dict(zip(SPEEDUPS, (best.speedup, best.low, best.high)))
    return {"best_k": best.key if best.speedup > 1 else 0, "k": best.key, **speedups, "verdict": verdict}


def _caveats(supposed: Supposition) -> list[Note]:
    profile, conditions = supposed.profile, supposed.conditions
    notes = profile_caveats(profile, untimed_for(profile, supposed.curve, conditions, supposed.method))
    if supposed.curve.is_textbook:
        text = "This model accepts tokens independently, where real ones come in easy and hard runs."
        notes.insert(0, Note("independent-tokens", text))
    if prefill_caveats(profile, conditions.batch_size, False) or (conditions.batch_size > 1 and conditions.target):
        text = "This leaves out the stalls for others' prefill, which bring a speedup closer to 1. See `simlab load`."
        notes.append(Note("stalls-left-out", text, profile.name))
    return notes


def known_drafters(target: NamedModel) -> list[NamedDrafter]:
    """Return the target's MTP layer, the drafters published for it, the smallest models that can draft, and n-grams."""
    published = {(one.method, one.drafter): None for one in catalogue.curves() if one.target == target.listed}
    named = {method for method, name in published if name}
    pairs = [(method, name) for method, name in published if name or method not in named]
    pairs += [(TARGET_MTP, "")] * has_mtp(target.config)
    listed, most = catalogue.models(), _LARGEST_SHARE * read_shape(target.config).active_weights
    label = listed[target.listed]["tokenizer"] if target.listed else None
    shapes = {name: read_shape(one) for name, one in listed.items() if one["tokenizer"] == label}
    small = [name for name, shape in shapes.items() if shape.active_weights <= most and not shape.expert_weights]
    small.sort(key=lambda name: shapes[name].active_weights)
    pairs += [*((DRAFT_MODEL.name, name) for name in small[:_DRAFT_MODELS]), ("ngram", "")]
    return [
        NamedDrafter(METHODS[method], name or None, find_model(name) if method == DRAFT_MODEL.name else None)
        for method, name in dict.fromkeys(pairs)
        if method != DRAFT_MODEL.name or name in listed
    ]


@dataclass
class _Inquiry:
    """All that the user asks about a target, but for the drafter."""

    target: NamedModel
    engine: Engine | None
    conditions: Conditions
    max_k: int
    given: Expected | None
    task: str | None
    profile: Profile | None  # Without one, `sizing` holds the arguments of `profile_from_names`.
    sizing: dict[str, Any]
    memory_gb: float | None

    def refusal(self, drafter: NamedDrafter) -> str | None:
        """Return why the engine cannot run this drafter, if it cannot."""
        if not self.engine:
            return None
        try:
            self.engine.check(Drafting(drafter.method.name, drafter.name))
            if drafter.model and drafter.method is DRAFT_MODEL:
                self.engine.check_vocabularies([one.config.size("vocab_size") for one in (self.target, drafter.model)])
        except SimlabError as error:
            return str(error)
        return None

    def suppose(self, drafter: NamedDrafter) -> Supposition:
        method, target = drafter.method.name, self.target
        name = (drafter.model and drafter.model.listed) or drafter.name
        share = size_share(target.config, drafter.model.config) if drafter.model else None
        pair = Pairing(target.listed or target.name, method, name, share)
        acceptance = self.given or expected(catalogue.curves(), pair, self.task)
        profile = self.profile or profile_from_names(target, drafter, engine=self.conditions.engine, **self.sizing)
        lengths = [self.max_k]
        if drafter.method.drafts == "block" and not self.profile:  # A head's block is no wider than it was trained for.
            lengths.append(max(profile.width_factor) - 1)
        if drafter.method.drafts in ("block", "copy") and not self.given:  # Longer drafts would seem to be free.
            lengths.append(max(acceptance.rates))
        longest = max(min(lengths), *(self.given.rates if self.given else [1]))
        return Supposition(profile, self.conditions, method, acceptance, longest)

    def memory(self, drafter: NamedDrafter, profile: Profile, k: int) -> Memory | None:
        if self.profile:
            return None
        device = catalogue.device(name) if (name := self.sizing["device"]) else catalogue.Device(0, 0)
        device = device._replace(memory_gb=self.memory_gb or device.memory_gb)
        config = drafter.model.config if drafter.model and drafter.method is DRAFT_MODEL else None
        return memory_of(profile, self.target.config, config, device, self.conditions.batch_size, k)

    def score(self, drafter: NamedDrafter) -> tuple[Supposition, dict[str, Any]]:
        """Return a drafter's curve, and its best length with the verdict. A pair that cannot run is not said to pay."""
        supposed = self.suppose(drafter)
        choice = _choice(_table(supposed))
        memory, refusal = self.memory(drafter, supposed.profile, choice.best.key), self.refusal(drafter)
        is_void = bool(refusal) or (memory is not None and memory.fits is False) or self._lacks_mtp(drafter, supposed)
        facts: dict[str, Any] = {"drafter": drafter.name or drafter.method.name, "method": drafter.method.name}
        facts |= _findings(choice.best, "open" if is_void and choice.pays else choice.verdict)
        if choice.verdict == "loses":
            facts["best_k"] = 0
        return supposed, facts | {"acceptance_basis": supposed.acceptance.basis, "memory": memory and memory._asdict()}

    def _lacks_mtp(self, drafter: NamedDrafter, supposed: Supposition) -> bool:
        is_unseen = not (drafter.name or has_mtp(self.target.config)) and supposed.acceptance.basis == "other pairs"
        return drafter.method.name == TARGET_MTP and is_unseen

    def _step_to_fit(self, drafter: str, memory: dict[str, Any], bits: float) -> NextStep:
        """Return the same question with fewer bits, or if that is not enough, with more devices."""
        options = self.sizing | {"memory_gb": self.memory_gb, "engine": self.conditions.engine}
        weights_gb = memory["target_gb"] + memory["drafter_gb"]
        if weights_gb * _FEW_BITS / bits + memory["cache_gb"] < memory["usable_gb"]:
            options["bits"] = _FEW_BITS
        else:
            options["tensor_parallel"] *= 2 ** math.ceil(math.log2(memory["needed_gb"] / memory["usable_gb"]))
        options |= {"batch_size": self.conditions.batch_size, "task": self.task}
        for k, rate in self.given.rates.items() if self.given else ():
            options |= {"acceptance": f"{rate:g}", "k": k}
        words: list[object] = ["simlab", "estimate", "--target", self.target.name, "--drafter", drafter]
        for name, value in sorted(options.items(), key=lambda item: item[0] != "device"):
            words += [] if value in (None, 1) else ["--" + name.replace("_", "-"), value]
        return NextStep(shell.join(words), "With fewer bits or more devices it may fit.")

    def _next_step(self, drafter: NamedDrafter, supposed: Supposition, k: int, flags: str) -> NextStep:
        name = drafter.name or (drafter.method.name if drafter.method.name == TARGET_MTP else "DRAFTER")
        model = name if drafter.method.cost.passes else None
        # simlab cannot record an MLX model, and one short run of it shows both the times and the acceptance.
        if not supposed.acceptance_matters_most(k) or self.conditions.engine == "mlx":
            conditions = self.conditions._replace(context=supposed.profile.context_tokens)
            return next_step(conditions, Drafting(drafter.method.name, drafter.name), flags)
        words = ["simlab", "record", "--target", self.target.name, *(["--drafter", model] if model else [])]
        count, device = self.sizing.get("tensor_parallel", 1), self.sizing.get("device")
        hardware = (f"{count}x{device}" if count > 1 else device) if device else "PROFILE"
        then = ["simlab", "recommend", "trace.parquet", "--hardware", hardware, "--engine"]
        return NextStep(
            shell.join([*words, "--prompts", "prompts.jsonl", "--out", "trace.parquet"]),
            "It finds the acceptance, which is the larger doubt, on your prompts and on any machine that can load the "
            f"models. Then run `{shell.join([*then, self.conditions.engine or 'ENGINE'])}`.",
        )

    def answer(self, drafter: NamedDrafter, supposed: Supposition, facts: dict[str, Any]) -> Estimated:
        """Return the whole answer for one drafter."""
        table, k, profile, engine = _table(supposed), facts["k"], supposed.profile, self.engine
        notes, flags = _caveats(supposed), None
        drafter = drafter._replace(name=drafter.name or supposed.acceptance.drafter)
        if refusal := self.refusal(drafter):
            notes.append(Note("no-flags", f"No flags are given. {refusal}", severity="void"))
        elif engine:
            drafting = Drafting(drafter.method.name, drafter.name, batch_size=self.conditions.batch_size)
            flags = engine.settings_at(k, drafting)
        if self._lacks_mtp(drafter, supposed):
            text = f"{self.target.name} lists no MTP layer, so these figures are for a usual one that it may not have."
            notes.append(Note("no-mtp", text, self.target.name, "void"))
        if not drafter.method.cost.passes:
            text = "N-grams gain only where the text repeats itself, and every step is taken to verify a whole draft."
            notes.append(Note("ngrams-assumed", text))
        step = self._next_step(drafter, supposed, k, flags or "the drafter")
        bits, draft_bits = (shape and shape.bits for shape in (profile.target_shape, profile.draft_shape))
        if bits and facts["memory"] and facts["memory"]["fits"] is False:
            flags, step = None, self._step_to_fit(facts["drafter"], facts["memory"], bits)
            text = "The models and the cache do not fit in memory, so no run would give these figures."
            notes.append(Note("does-not-fit", text, profile.name, "void"))
        notes += pairing_caveats(self.target.name, drafter.name, profile)
        by_size = supposed.by_batch_size(k) if profile.prices_batches and (not engine or engine.batches) else []
        longest = self.target.config.size("max_position_embeddings", "n_positions", default=_LONGEST_CONTEXT)
        by_context = supposed.by_context(k, longest)
        context = round(self.conditions.context or profile.context_tokens)
        off = engine and facts["verdict"] == "loses" and engine.do_not_speculate
        facts = facts | {
            "target": self.target.name,
            "device": profile.name if self.profile else profile.device.removeprefix("1 x "),
            "engine": self.conditions.engine,
            "bits": bits,
            "draft_bits": draft_bits,
            "batch_size": self.conditions.batch_size,
            "context": context,
            "acceptance": (table["tokens_per_round"][k - 1].item() - 1) / k,
            "acceptance_sources": supposed.acceptance.sources,
            "break_even_acceptance": table["break_even_acceptance"][k - 1].item(),
            "stops_paying_at": gain_ends(by_size, "batch_size", self.conditions.batch_size)
            | gain_ends(by_context, "context", context),
            "by_batch_size": by_size,
            "by_context": by_context,
            "settings": off or (flags if facts["verdict"] == "pays" else None),
            "next_step": step.command,
            "then": step.then,
            "notes": notes,
        }
        return Estimated(table, facts)

    def ranking(self) -> Estimated:
        """Return the answer for the best of the drafters that are known, with them all in `by_drafter`."""
        known = known_drafters(self.target)
        drafters = [drafter for drafter in known if not self.refusal(drafter)]
        if not drafters:
            raise SimlabError(
                f"simlab knows no drafter that {self.conditions.engine} can run for {self.target.name}. Name one as "
                "--drafter, or a method such as eagle3."
            )
        scored = [(drafter, *self.score(drafter)) for drafter in drafters]

        def merit(facts: dict[str, Any]) -> tuple[bool, float]:
            fits = not facts["memory"] or facts["memory"]["fits"] is not False
            return fits, Candidate(None, facts["speedup"], facts["speedup_low"]).cautious

        scored.sort(key=lambda one: merit(one[2]), reverse=True)
        answer = self.answer(*scored[0])
        # Only some engines have simlab's n-gram drafter, which says nothing about this target.
        refused = {self.refusal(one): one for one in reversed(known) if one not in drafters and one.method.cost.passes}
        for refusal, drafter in refused.items():
            name = drafter.name or drafter.method.name
            answer.facts["notes"].append(Note("drafter-left-out", f"{name} is left out. {refusal}", name, "info"))
        answer.facts["by_drafter"] = [
            {key: facts[key] for key in _RANKED} | {"fits": facts["memory"] and facts["memory"]["fits"]}
            for *_, facts in scored
        ]
        return answer


def _on_a_profile(supposed: Supposition) -> Estimated:
    """Return the answer where no model is named. As in a sweep, the best length is that with the highest figure."""
    table = _table(supposed)
    choice = _choice(table)
    return Estimated(table, _findings(choice.fastest, choice.verdict) | {"notes": _caveats(supposed)})


@public
def estimate(
    acceptance: float | None = None,
    hardware: ProfileLike | None = None,
    *,
    target: PathLike | None = None,
    drafter: PathLike | None = None,
    device: str | None = None,
    engine: str | None = None,
    task: str | None = None,
    k: int | None = None,
    bits: float | None = None,
    draft_bits: float | None = None,
    tensor_parallel: int = 1,
    bandwidth_gbs: float | None = None,
    tflops: float | None = None,
    memory_gb: float | None = None,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    max_k: int = 16,
    batch_size: int = 1,
    context: int | None = None,
) -> "pd.DataFrame":
    """Return the speedup for each length from 1 to `max_k`. `attrs` holds the rest of what --json prints.

    The times are a profile's, or are estimated for `target` and `drafter` on `device`. With no `drafter`, those known
    for the target are ranked. `acceptance` is accepted over drafted tokens at `k`, which is 1 unless given. Without it,
    published curves for `task` stand in. `context` is the number of tokens before each round.
    """
    return estimated(**locals()).frame()


def estimated(
    acceptance: float | None,
    hardware: ProfileLike | None,
    target: PathLike | None,
    drafter: PathLike | None,
    engine: str | None,
    task: str | None,
    k: int | None,
    tensor_parallel: int,
    memory_gb: float | None,
    draft_ms: float | None,
    target_ms: float | None,
    max_k: int,
    batch_size: int,
    context: int | None,
    **sizing: Any,
) -> Estimated:
    """Answer as `estimate` does. `sizing` holds its arguments that describe the device and the weights' bits."""
    check_range("--max-k", max_k, 1, MAX_DRAFT_TOKENS)
    check_range("--k", 1 if k is None else k, 1, MAX_DRAFT_TOKENS)
    check_range("--memory-gb", 1 if memory_gb is None else memory_gb, 0.001, 10**6)
    Options(batch_size=batch_size, context=context)  # This checks both.
    if acceptance is not None and not 0 <= acceptance <= 1:
        raise SimlabError(f"--acceptance is a probability in 0..1, but is {acceptance}. Write 70% as 0.7.")
    if (acceptance is None and k is not None) or (acceptance is not None and task is not None):
        raise SimlabError("Give your own --acceptance, with the --k at which it holds, or else a --task.")
    rules = ENGINES.named(engine) if engine else None
    if rules and batch_size > 1 and not rules.batches:
        raise SimlabError(f"{rules.name} speculates for one request at a time. Leave out --batch-size.")
    if target and not sizing["device"] and isinstance(hardware, str) and catalogue.device_named(hardware):
        sizing["device"], hardware = hardware, None
    given = None if acceptance is None else Expected({k or 1: acceptance})
    conditions = Conditions(batch_size, context or 0, rules.name if rules else None, context_given=context is not None)
    is_sized = tensor_parallel != 1 or any(value is not None for value in (*sizing.values(), memory_gb))
    is_timed = any(value is not None for value in (hardware, draft_ms, target_ms))
    if is_sized and (is_timed or not target):
        raise SimlabError("Give --target with a --device and its options, or else a profile's times, but not both.")
    max_k = max(max_k, k or 1)
    if target is None:
        method = named_method(str(drafter)) if drafter else None
        if given is None or (drafter and not method):
            raise SimlabError(
                "Name the models and the device, as in --target Qwen/Qwen3-32B --device h100-sxm --engine vllm. Or "
                "give --acceptance, with --hardware or with --draft-ms and --target-ms."
            )
        profile = load_profile(hardware, draft_ms=draft_ms, target_ms=target_ms)
        answer = _on_a_profile(Supposition(profile, conditions, method.name if method else None, given, max_k))
    else:
        model = find_model(target)
        timed = load_profile(hardware, draft_ms=draft_ms, target_ms=target_ms) if is_timed else None
        sizing |= {"tensor_parallel": tensor_parallel, "context": context}
        conditions = conditions._replace(target=model.name)
        inquiry = _Inquiry(model, rules, conditions, max_k, given, task, timed, sizing, memory_gb)
        if drafter is not None:
            named = find_drafter(drafter, model)
            answer = inquiry.answer(named, *inquiry.score(named))
        elif given or timed:
            raise SimlabError("An acceptance or a profile holds for one drafter. Name it as --drafter.")
        else:
            answer = inquiry.ranking()
    answer.facts.update(speculate=answer.facts["verdict"] == "pays", notes=announce(answer.facts["notes"]))
    return answer
