"""Measures this machine. The kinds of pass take turns in shuffled order, so that a slow spell affects all alike."""

import contextlib
import platform
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from simlab.core.errors import SimlabError, public
from simlab.core.limits import MAX_BATCH_SIZE, MAX_DRAFT_TOKENS, MAX_REQUEST_TOKENS, MAX_TREE_TOPK, check_range
from simlab.core.notes import listening, notify
from simlab.core.progress import progress_bar
from simlab.drafters.methods import DRAFT_MODEL, METHODS
from simlab.hardware.catalogue import device_named
from simlab.hardware.profile import DrafterTimes, Profile, make_profile
from simlab.hardware.shapes import CHECKED_FAMILIES, read_shape
from simlab.hardware.shapes.config import read_config
from simlab.policies import Policy
from simlab.policies.specs import parse_policy
from simlab.policies.traits import traits
from simlab.recording.drafters import drafter_models
from simlab.recording.drafters.base import BlockSizes
from simlab.recording.drafters.draft_model import DraftModelProposer
from simlab.recording.live.decoder import Decoder
from simlab.recording.live.pair import Pair
from simlab.recording.models.devices import PassTooLarge
from simlab.recording.models.model import Model, ModelLike, as_model, versions
from simlab.recording.models.probes import Probe, ProbeKey, ProbeSizes, filler_tokens, model_probes
from simlab.recording.models.readout import FunctionLike, Readout
from simlab.recording.models.sampling import Sampling
from simlab.recording.models.session import Session
from simlab.recording.plan import Drafters, named_drafters
from simlab.traces.tree_shape import TreeShape

WIDTHS = (2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 24, 32)
_TREE_STEPS = 4
_BATCH_WIDTHS = (1, 2, 4, 8)
_IDLE_TOKENS = 60
# The decoder runs these policies with no model behind it, to time its overhead.
_IDLE = {"plain": "static:k=0", "one": "static:k=1", "five": "static:k=5", "signals": "llamacpp:max=5,p_min=0"}


class _InstantSession(Session):
    """A session that answers at once, which leaves only the decoder's overhead to be timed."""

    def __init__(self, model: Model) -> None:
        self.model, self._logits = model, Session(model).logits(filler_tokens(model, 2)).repeat(8, 1)

    def logits(self, sequence: list[int], keep: int = 1, settled: int | None = None) -> torch.Tensor:
        return self._logits[:keep]


def _idle_probe(model: Model, spec: str) -> Probe:
    session, policy, greedy = _InstantSession(model), parse_policy(spec), Sampling()
    signals, readout = dict.fromkeys(traits(policy).signals, 0), Readout(model.vocab_size)
    assert isinstance(policy, Policy)

    def probe() -> int:
        random = np.random.default_rng(0)
        drafter = DraftModelProposer(session, readout, greedy, random)
        decoder = Decoder(session, drafter, [0], _IDLE_TOKENS, [], greedy, random, signals=signals)
        return len(list(decoder.sequential(policy)))

    return probe


def _time_probes(
    probes: dict[Any, Probe], repeats: int, show: bool, synchronise: Callable[[], None]
) -> dict[Any, np.ndarray]:
    """Return `repeats` samples of each probe's milliseconds per unit, taken after one turn to warm up."""
    samples: dict[Any, list[float]] = {key: [] for key in probes}
    keys, random = list(probes), np.random.default_rng(0)
    with progress_bar("Profile", (repeats + 1) * len(keys), show) as advance:
        for _ in range(repeats + 1):
            for key in (keys[index] for index in random.permutation(len(keys))):
                synchronise()
                began_s = time.perf_counter()
                units = probes[key]() or 1
                synchronise()
                samples[key].append(1000 * (time.perf_counter() - began_s) / units)
                advance(1)
    return {key: np.array(values[1:]) for key, values in samples.items()}


def _device_name(model: Model) -> str:
    if model.device.startswith("cuda"):
        devices = sorted(model.devices, key=str)
        names = Counter(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU" for device in devices)
        return " + ".join(f"{count} x {name}" if count > 1 else name for name, count in names.items())
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads" if model.device == "cpu" else model.device


def _physical_fields(pair: Pair) -> dict[str, Any]:
    """Return the drafter's method, the models' shapes and the device's figures, as far as they are known."""
    fields: dict[str, Any] = {"method": pair.method} if pair.drafter else {}
    if device := device_named(_device_name(pair.target)):
        fields |= {"bandwidth_gbs": float(device.bandwidth_gbs), "tflops": float(device.tflops)}
    models = {"target_shape": pair.target, "draft_shape": pair.drafter if pair.method == DRAFT_MODEL.name else None}
    for key, model in models.items():
        with contextlib.suppress(SimlabError), listening(lambda note: None):  # A shape only narrows the ranges.
            if model and model.fits_config and (config := read_config(model.stored_config)).family in CHECKED_FAMILIES:
                bits = 32 if "float32" in str(model.loaded_dtype) else 16
                fields[key] = read_shape(config, None if getattr(model.module, "is_quantized", False) else bits)
    return fields


def _tree_probes(pair: Pair, context: int, topks: Sequence[int]) -> dict[ProbeKey, Probe]:
    """Return probes of a one-step tree and a deeper one for each `topk`. They differ by the later steps' cost."""
    if not (topks and pair.setup.drafter and pair.setup.drafter.grows_trees):
        return {}
    grower = pair.setup.drafter.grower(pair.new_session(), context + _TREE_STEPS)
    grower.read(filler_tokens(pair.target, context))

    def probe(shape: TreeShape) -> None:
        grower.grow(shape)

    shapes = [TreeShape(topk, steps) for topk in topks for steps in (1, _TREE_STEPS)]
    return {(f"tree of {shape.steps}", 1, shape.topk): partial(probe, shape) for shape in shapes}


def _pair_probes(pair: Pair, sizes: ProbeSizes) -> dict[ProbeKey, Probe]:
    probes = model_probes("target", pair.target, sizes, [1, *sizes.widths], _BATCH_WIDTHS)
    return probes | (pair.setup.drafter.probes(sizes) if pair.setup.drafter else {})


def _single_probes(pair: Pair, sizes: ProbeSizes, topks: Sequence[int]) -> dict[ProbeKey, Probe]:
    idle = {(f"idle {name}", 1, 1): _idle_probe(pair.target, spec) for name, spec in _IDLE.items()}
    return _pair_probes(pair, sizes) | idle | _tree_probes(pair, sizes.context, sorted({*topks} - {1}))


def _time_batches(pair: Pair, context: int, sizes: Sequence[int], repeats: int, show: bool) -> dict[Any, np.ndarray]:
    """Time each batch size by itself, so that only its caches are held. Stop at the first that does not fit."""

    def probes_at(size: int) -> dict[ProbeKey, Probe]:
        probes = _pair_probes(pair, ProbeSizes((), context, 0, [size]))
        return {key: probe for key, probe in probes.items() if key[1] == size}

    samples: dict[Any, np.ndarray] = {}
    for size in sizes:
        try:
            with pair.target.running("profiling"), torch.inference_mode():
                samples |= _time_probes(probes_at(size), repeats, show, pair.setup.synchronise)
        except PassTooLarge:
            notify(
                "batches-untimed",
                f"Batches of {size} or more are not measured, as they do not fit in memory at a context of {context}. "
                "Lower --context to measure them.",
                pair.target.name,
            )
            break
    return samples


def measure_pair(
    pair: Pair,
    *,
    widths: Sequence[int] = WIDTHS,
    context: int = 128,
    long_context: int = 1024,
    batch_sizes: Sequence[int] = (4, 16),
    topks: Sequence[int] = (2, 4, 8),
    repeats: int = 7,
    progress: bool = False,
) -> Profile:
    """Return a profile of loaded models. The curve is measured at `context`, and its slope up to `long_context`."""
    check_range("--repeats", repeats, 2, 10_000)
    check_range("--context", context, 2, MAX_REQUEST_TOKENS)
    check_range("--long-context", long_context, 0, MAX_REQUEST_TOKENS)
    for name, values, limit in (
        ("--widths", widths, MAX_DRAFT_TOKENS + 1),
        ("--batch-sizes", batch_sizes, MAX_BATCH_SIZE),
        ("--topk", topks, MAX_TREE_TOPK),
    ):
        for value in values:
            check_range(name, value, 1, limit)
    drafter = pair.setup.drafter
    widths, batch_sizes = sorted({*widths} - {1}), sorted({*batch_sizes} - {1})
    far = min(long_context, pair.setup.position_limit() - 1)
    pair.setup.check_length(context + max([8, *widths]), "--context")
    pair.check_timeable()
    if batch_sizes and Session(pair.target).stepwise:
        message = f"Batches are not measured, as transformers cannot take tokens back from '{pair.target.name}'."
        notify("batches-untimed", message, pair.target.name)
        batch_sizes = []
    with pair.target.running("profiling", "lower --context, --long-context or --widths"), torch.inference_mode():
        samples = _time_probes(
            _single_probes(pair, ProbeSizes(widths, context, far, ()), topks), repeats, progress, pair.setup.synchronise
        )
    samples |= _time_batches(pair, context, batch_sizes, repeats, progress)
    ms = {key: float(np.median(values)) for key, values in samples.items()}

    # The decoder's overhead has three parts: plain decoding's, one for each drafted token, and one for each round.
    plain_ms, one_ms, five_ms, signals_ms = (ms[f"idle {name}", 1, 1] for name in _IDLE)
    token_ms = max(five_ms - one_ms, 0) / 4
    added_ms = token_ms + ms.get(("draft_logits", 1, 1), 0)

    def timings(size: int) -> dict[str, Any]:
        curve = {key[2]: value + plain_ms for key, value in ms.items() if key[:2] == ("target", size)}
        drafting = {"draft_ms": ms["drafter", size, 1] + added_ms} if ("drafter", size, 1) in ms else {}
        return {"target_ms": curve.pop(1), "verify_ms": curve, **drafting}

    def slope(role: str) -> float:
        rise_ms = ms.get((f"{role} far", 1, 1), 0) - ms.get((role, 1, 1), 0)
        return float(np.clip(rise_ms / max(far - context, 1), 0, ms.get((role, 1, 1), 0) / context / 2))

    def topk_factor(topk: int) -> float:
        step_ms = (ms[f"tree of {_TREE_STEPS}", 1, topk] - ms["tree of 1", 1, topk]) / (_TREE_STEPS - 1)
        return max(step_ms / timings(1)["draft_ms"], 1.0)

    def spread(role: str) -> float:
        spreads = [np.subtract(*np.percentile(samples[key], [75, 25])) / ms[key] for key in ms if key[0] == role]
        return float(np.median(spreads)) if spreads else 0.0

    library = ", ".join(f"{name} {version}" for name, version in versions().items())
    fields = {
        "basis": "measured",
        "engine": "transformers",
        "device": _device_name(pair.target),
        "target": pair.target.name,
        "drafter": drafter.name if drafter else "",
        "source": f"simlab profile, {pair.target.loaded_dtype}, median of {repeats} interleaved repeats ({library})",
        **timings(1),
        "round_overhead_ms": max(one_ms - plain_ms - token_ms, 0.0),
        "signal_ms": max(signals_ms - five_ms, 0.0) / 5,
        "own_signal_ms": ms.get(("signals", 1, 1)),
        "backlog_ms": max(ms.get(("drafter", 1, 2), 0) - ms.get(("drafter", 1, 1), 0), 0.0),
        "topk_factor": {topk: topk_factor(topk) for what, _, topk in ms if what == "tree of 1"},
        "context_tokens": float(context),
        "verify_context_ms": slope("target"),
        "draft_context_ms": slope("drafter"),
        "prefill_token_ms": ms["target prefill", 1, context] / context,
        "draft_prefill_token_ms": ms.get(("drafter prefill", 1, context), 0.0) / context,
        "batch": {size: timings(size) for size in batch_sizes if ("target", size, 1) in ms},
        "spread": {"target": spread("target"), "drafter": spread("drafter")},
        **_physical_fields(pair),
        **(drafter.profile_fields(ms) if drafter else {}),
    }
    return make_profile({"name": "measured"} | fields, "The measured profile")


def _as_further(measured: Profile, main: Profile) -> dict[str, Any]:
    """Return a profile's drafter as a table of another's. Its times keep their proportion to the target's."""
    scale = main.target_ms / measured.target_ms  # This takes out any drift in the machine's speed between the two.
    fields = measured.model_dump(include={*DrafterTimes.model_fields, "method"}, exclude_none=True)
    fields |= {key: ms * scale for key, ms in fields.items() if key.endswith("_ms") and isinstance(ms, float)}
    levels = {size: level for size, level in measured.batch.items() if size in main.batch and level.draft_ms}
    return fields | {"batch_draft_ms": {size: (level.draft_ms or 0) * scale for size, level in levels.items()}}


@public
def measure_profile(
    target: ModelLike,
    drafter: Drafters = None,
    *,
    dtype: str = "auto",
    device: str = "auto",
    block_size: BlockSizes = None,
    sub_block_size: int = 8,
    draft_logits: FunctionLike = None,
    signals: FunctionLike = None,
    **options: Any,
) -> Profile:
    """Time Hugging Face models on this machine, and return their profile.

    Several drafters, given as for `record`, each get their own times in it. `options` are `widths`, `context`,
    `long_context`, `batch_sizes`, `topks`, `repeats` and `progress`.
    """
    model, profiles = as_model(target, dtype, device), dict[str, Profile]()
    settings: dict[str, Any] = {"block_size": block_size, "sub_block_size": sub_block_size}
    settings |= {"draft_logits": draft_logits, "signals": signals}
    for name, one in (drafter_models(drafter, dtype, device) or {"": drafter}).items():
        pair = Pair(model, one, dtype=dtype, device=device, **settings)
        profiles[name] = measure_pair(pair, **options)
        options["widths"] = ()  # The verify curve is the target's, and is timed once.
        if pair.setup.drafter and pair.drafter is not named_drafters(drafter).get(name, drafter):  # It was loaded here.
            pair.setup.drafter.unload()
    main = profiles.pop(next(iter(profiles)))
    if not profiles:
        return main
    # A key under [drafters] that is a method's name would make the table that of every drafter of the method.
    further = {
        f"{name}-drafter" if name.lower() in METHODS else name: _as_further(one, main) for name, one in profiles.items()
    }
    noise = max(one.spread["drafter"] for one in (main, *profiles.values()))
    fields = main.model_dump() | {"drafters": further, "spread": main.spread | {"drafter": noise}}
    return make_profile(fields, "The measured profile")
