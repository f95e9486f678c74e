"""Checks that recording and live decoding agree on this machine's device."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch

from simlab.core.errors import SimlabError, one_of, public
from simlab.core.files import scratch_folder, writing_scratch
from simlab.core.limits import MAX_REQUEST_TOKENS, check_range
from simlab.core.notes import listening
from simlab.core.progress import progress_bar
from simlab.core.prompts import Prompts
from simlab.hardware.profile import Profile
from simlab.policies import Tree
from simlab.policies.specs import parse_policy
from simlab.recording.live.decoder import Generation, first_difference
from simlab.recording.live.miniatures import MINIATURES, PROMPTS, Miniature
from simlab.recording.live.pair import Pair
from simlab.recording.live.profiler import measure_pair
from simlab.recording.live.validation import same_rounds
from simlab.recording.models.devices import pick_device
from simlab.recording.models.model import DTYPES, ModelLike, versions
from simlab.recording.models.session import Session
from simlab.simulation.sweeps.replay import replay
from simlab.simulation.sweeps.trajectory import trajectory
from simlab.traces import Trace

Verdict = Literal["same", "close", "differs", "fails"]

_DEPTH = 4
_STATIC, _CONFIDENCE = f"static:k={_DEPTH}", f"confidence:threshold=0.4,max={_DEPTH}"
_TREE = Tree(topk=2, steps=3, nodes=5)
_GREEDY: dict[str, Any] = {"draft_sampling": "greedy"}
# The rounds do not depend on the profile.
_ANY_PROFILE = Profile(target_ms=10.0, draft_ms=1.0, verify_ms={64: 20.0}, topk_factor={2: 1.0})
_ROUNDS_TOLERANCE = 0.1  # At 16 bits, replay's count of rounds may miss the live count by this share.
_TIE_STEPS = 8  # Two logits tie if they are within this many of the precision's smallest steps.
_DEFAULT_PROMPTS = (
    "Explain in a paragraph why the sky is blue.",
    "Write a Python function that tests whether a number is prime.",
    "A train covers 180 km in 2.5 hours. What is its mean speed? Show each step.",
)


@dataclass(frozen=True)
class CheckedPair:
    """One pair's verdict. `close` means agreement up to rounding, and `fails` that an error stopped the check."""

    name: str
    verdict: Verdict
    rounds: int = 0  # This many rounds ran live.
    accepted: int = 0  # This many drafted tokens were accepted in those rounds.
    detail: str = ""


@dataclass(frozen=True)
class DeviceCheck:
    """The result of `check_device`. `passed` says whether all its `pairs` agreed, and `conclusion` says so in words."""

    device: str
    dtype: str
    versions: dict[str, str]
    pairs: list[CheckedPair]

    @property
    def passed(self) -> bool:
        return all(pair.verdict in ("same", "close") for pair in self.pairs)

    @property
    def conclusion(self) -> str:
        where = f"on {self.device} in {self.dtype}"
        if failed := [pair.name for pair in self.pairs if pair.verdict in ("differs", "fails")]:
            libraries = ", ".join(f"{name} {version}" for name, version in self.versions.items())
            return f"FAILED {where} ({libraries}). Do not rely on recordings made here with: {'; '.join(failed)}."
        if any(pair.verdict == "close" for pair in self.pairs):
            return f"PASSED {where}: recordings match live decoding up to rounding, which flips near ties."
        return f"PASSED {where}: recordings match live decoding, round for round."

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "conclusion": self.conclusion} | asdict(self)


def _is_tie(pair: Pair, before: list[int], tokens: list[int]) -> bool:
    """Say whether the target nearly ties between `tokens`, so that rounding may pick either."""
    with pair.target.running("checking a near tie", "use shorter prompts"), torch.inference_mode():
        logits = Session(pair.target).logits(before)[0].float()
    step = max(torch.finfo(pair.target.module.dtype).eps, 1e-5) * logits.abs().max()
    return bool(logits.max() - logits[tokens].min() <= _TIE_STEPS * step)


def _grows_trees(pair: Pair) -> bool:
    alone = pair.lookup is None and pair.setup.drafter
    return bool(alone and alone.grows_trees and not pair.sampling.temperature)


def _policies(pair: Pair) -> list[str]:
    """Return one policy of each family that the pair can run. A drafter with no model has no confidence."""
    specs = [_STATIC] if pair.drafter is None else [_STATIC, _CONFIDENCE]
    return [*specs, _TREE.spec] if _grows_trees(pair) else specs


def _record(pair: Pair, prompts: Any, max_new_tokens: int, **options: Any) -> Trace:
    trees = [_TREE.shape] if _grows_trees(pair) else []
    return pair.record(prompts, max_new_tokens, _DEPTH, trees=trees, **options)


def _differences(pair: Pair, trace: Trace, spec: str, runs: list[Generation]) -> Iterator[tuple[Verdict, str]]:
    """Yield each difference between one policy's live runs and the recording, and whether rounding explains it."""
    requests, departed = list(trace.requests()), False
    for request, run in zip(requests, runs):
        if (at := first_difference(run.tokens, request["output"])) is not None:
            choices, departed = run.tokens[at : at + 1] + request["output"][at : at + 1], True
            tie = _is_tie(pair, request["prompt"] + run.tokens[:at], choices)
            where = f"Under {spec}, request {run.id} leaves the recorded output at token {at}"
            yield ("close", f"{where}, a near tie.") if tie else ("differs", f"{where}, which is no near tie.")
    if departed:  # Rounds can be compared only on the same text, so record the drafter again on the live text.
        texts = [{"id": run.id, "prompt": r["prompt"], "output": run.tokens} for r, run in zip(requests, runs)]
        budget = trace.header.max_new_tokens or max(len(run.tokens) for run in runs)
        completions = Trace.from_requests({"kind": "tokens", "eos": trace.header.eos}, texts, "live")
        trace = _record(pair, None, budget, completions=completions)
    predicted, live_rounds = replay(trace, spec, _ANY_PROFILE, **pair.decoding).rounds, sum(len(r.rounds) for r in runs)
    is_rounding = pair.target.module.dtype.itemsize < 4 and abs(len(predicted) / live_rounds - 1) <= _ROUNDS_TOLERANCE
    verdict: Verdict = "close" if is_rounding else "differs"
    for run in runs:
        if not same_rounds(run, predicted[predicted["id"] == run.id]):
            counts = f"{live_rounds} rounds ran in all, and replay has {len(predicted)}"
            yield verdict, f"Under {spec}, request {run.id} has other rounds: {counts}."
        elif run.spans != trajectory(trace, spec, run.id, **pair.decoding):
            yield verdict, f"Under {spec}, request {run.id} drafts other tokens."


def _trajectories(trace: Trace) -> list[Any]:
    return [trajectory(trace, _STATIC, request["id"]) for request in trace.requests()]


def _check_pair(name: str, pair: Pair, prompts: Prompts, tokens: int, on_cpu: Pair | None = None) -> CheckedPair:
    trace, rounds = _record(pair, prompts, tokens), []
    differences: list[tuple[Verdict, str]] = []
    for spec in _policies(pair):
        runs = [pair.decode(r["id"], r["prompt"], parse_policy(spec), tokens) for r in trace.requests()]
        rounds += [round_ for run in runs for round_ in run.rounds]
        if not pair.sampling.temperature:  # A sampled run matches its recording only in distribution.
            differences += _differences(pair, trace, spec, runs)
    if on_cpu and _trajectories(trace) != _trajectories(_record(on_cpu, prompts, tokens)):
        differences.append(("differs", "Its recording is not the one that the CPU makes."))
    if not pair.offloaded():
        measure_pair(pair, widths=[2], context=8, long_context=0, batch_sizes=[2], topks=[2], repeats=2)
    serious = [difference for difference in differences if difference[0] == "differs"]
    verdict, detail = next(iter(serious or differences), ("same", ""))
    return CheckedPair(name, verdict, len(rounds), sum(round_.accepted for round_ in rounds), detail)


def _check_miniature(name: str, miniature: Miniature, dtype: str, device: str, tokens: int) -> CheckedPair:
    options = miniature.options if "temperature" in miniature.options else _GREEDY | miniature.options
    # Notes on these made-up models would tell the user nothing.
    with scratch_folder() as folder, listening(lambda note: None):
        with writing_scratch():
            paths = miniature.write(folder)
        try:
            pair = Pair(*paths, dtype=dtype, device=device, **options)
            compares = device != "cpu" and dtype == "float32"
            on_cpu = Pair(*paths, dtype=dtype, device="cpu", **options) if compares else None
            return _check_pair(name, pair, PROMPTS, tokens, on_cpu)
        except Exception as error:  # Kernels raise many types of exception, and the other pairs are still to be tried.
            return CheckedPair(name, "fails", detail=" ".join(f"{type(error).__name__}: {error}".split())[:400])


@public
def check_device(
    target: ModelLike | None = None,
    drafter: ModelLike | None = None,
    prompts: Prompts | None = None,
    *,
    device: str = "auto",
    dtype: str = "auto",
    max_new_tokens: int | None = None,
    progress: bool = False,
    **options: Any,
) -> DeviceCheck:
    """Record, decode live and profile on `device`, and compare each live round with replay's.

    With no models it runs tiny built-in ones of every kind, and off the CPU in both float32 and bfloat16. With your
    own pair, `options` are those of `Pair`.
    """
    check_range("--max-new-tokens", 1 if max_new_tokens is None else max_new_tokens, 1, MAX_REQUEST_TOKENS)
    if target is not None and drafter is not None:
        pair = Pair(target, drafter, dtype=dtype, device=device, **_GREEDY | options)
        if pair.sampling.temperature:
            raise SimlabError("The check compares rounds one by one, so it needs greedy decoding.")
        name = pair.drafter.name if pair.drafter else str(drafter)
        checked = _check_pair(name, pair, prompts or _DEFAULT_PROMPTS, max_new_tokens or 64)
        return DeviceCheck(pair.target.device, pair.target.loaded_dtype, versions(), [checked])
    if target is not None or drafter is not None or prompts is not None or options:
        raise SimlabError("To check your own pair, with its own prompts or options, give both --target and --drafter.")
    device, pairs = pick_device(device), []
    # A GPU has other kernels for 16 bits, and those are the ones that real checkpoints meet.
    usual = ["float32"] if device == "cpu" else ["float32", "bfloat16"]
    dtypes = usual if one_of("dtype", dtype, DTYPES) == "auto" else [dtype]
    with progress_bar("Checking", len(MINIATURES) * len(dtypes), progress) as advance:
        for precision, (name, miniature) in itertools.product(dtypes, MINIATURES.items()):
            label = f"{name} ({precision})" if len(dtypes) > 1 else name
            pairs.append(_check_miniature(label, miniature, precision, device, max_new_tokens or 20))
            advance(1)
    return DeviceCheck(device, " and ".join(dtypes), versions(), pairs)
