"""Compares prediction with measurement. The prediction uses only a trace and a profile, made before any timed run."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from simlab.core import compiling
from simlab.core.errors import SimlabError, public
from simlab.core.limits import MAX_DRAFT_TOKENS, check_range
from simlab.core.notes import announce
from simlab.core.progress import progress_bar
from simlab.core.prompts import Prompts, read_prompts
from simlab.core.tokens import TemplateArguments
from simlab.hardware.profile import Profile, ProfileLike, load_profile
from simlab.policies import Setting, Static
from simlab.policies.builtin.tree import trees_among
from simlab.policies.specs import Policies, parse_grid
from simlab.policies.traits import role_of, traits
from simlab.recording.live.decoder import Generation, first_difference
from simlab.recording.live.pair import Pair
from simlab.recording.live.profiler import WIDTHS, measure_pair
from simlab.recording.models.model import ModelLike
from simlab.simulation.named_devices import with_drafter_of
from simlab.simulation.options import Options
from simlab.simulation.sweeps.replay import Replay, replayed
from simlab.traces import Trace

DEFAULT_POLICIES = ("static:k=1/2/4/8", "confidence", "heuristic")


def _hook_ms(trace: Trace, policy: Setting, profile: Profile, options: Options) -> float:
    """Return what the policy's Python code costs in a round: its interpreted replay, less its compiled one."""

    def timed(compiled: bool) -> tuple[float, Replay]:
        began_s = time.perf_counter()
        result = replayed(trace, policy, profile, replace(options, compiled=compiled))
        return 1000 * (time.perf_counter() - began_s), result

    if role_of(policy) != "dynamic":
        return 0.0
    with compiling.always():
        python_ms = min(timed(False)[0] for _ in range(3))
        compiled_ms, result = min((timed(True) for _ in range(3)), key=lambda run: run[0])
    if traits(result._policy).obstacle:  # Both replays were interpreted, so there is nothing to take off.
        compiled_ms = 0.0
    return max(python_ms - compiled_ms, 0) / result.summary["rounds"]


def _predict(pair: Pair, trace: Trace, policy: Setting, profile: Profile) -> tuple[Replay, dict[str, float]]:
    options, profile = Options(**pair.decoding), with_drafter_of(trace.header, profile)
    result, flat = (replayed(trace, policy, hardware, options) for hardware in (profile, profile.flattened()))
    hook_ms, summary = _hook_ms(trace, policy, profile, options), result.summary
    speedup = summary["baseline_ms"] / (summary["total_ms"] + hook_ms * summary["rounds"])
    return result, {"predicted_speedup": speedup, "flat_speedup": flat.speedup, "policy_overhead_ms": hook_ms}


def same_rounds(run: Generation, predicted: pd.DataFrame) -> bool:
    live = [[round_.start, len(round_.draft), round_.accepted, round_.passes] for round_ in run.rounds]
    return live == predicted[["start", "drafted", "accepted", "passes"]].to_numpy().tolist()


@dataclass
class _LiveRuns:
    """A setting, with the results of its live runs. `expected` has replay's rounds for each request."""

    policy: Setting
    expected: dict[Any, pd.DataFrame]
    decode_ms: np.ndarray  # This and `tokens` have one entry for each repeat.
    tokens: np.ndarray
    rounds: int = 0  # This counts the rounds of one repeat.
    rounds_match: bool = True
    departures: dict[str, int] = field(default_factory=dict)  # These say where an output left the recorded one.

    @property
    def token_ms(self) -> np.ndarray:
        return self.decode_ms / self.tokens

    def run(self, pair: Pair, request: dict[str, Any], max_new_tokens: int, profile: Profile, repeat: int) -> None:
        name, expected = request["id"], self.expected.get(request["id"])
        policy = pair.scripted(expected) if traits(self.policy).planned else self.policy
        run = pair.decode(name, request["prompt"], policy, max_new_tokens, profile)
        self.decode_ms[repeat] += run.decode_ms
        self.tokens[repeat] += len(run.tokens)
        if repeat == 0:
            self.rounds += len(run.rounds)
        self.rounds_match &= expected is None or same_rounds(run, expected)
        if (place := first_difference(run.tokens, request["output"])) is not None:
            self.departures[name], self.rounds_match = place, False


def _row(runs: _LiveRuns, plain: list[_LiveRuns], result: Replay, predicted: dict[str, float]) -> dict[str, Any]:
    first_ms, second_ms = (baseline.token_ms for baseline in plain)
    plain_ms = (first_ms + second_ms) / 2
    measured, speedups = plain_ms.mean() / runs.token_ms.mean(), plain_ms / runs.token_ms
    return {
        "policy": runs.policy.spec,
        "fidelity": result.summary["fidelity"],
        "rounds_match": runs.rounds_match,
        "predicted_rounds": result.summary["rounds"],
        "measured_rounds": runs.rounds,
        **predicted,
        "measured_speedup": measured,
        "error": predicted["predicted_speedup"] / measured - 1,
        "flat_error": predicted["flat_speedup"] / measured - 1,
        "noise": speedups.std(ddof=1) / measured if len(speedups) > 1 else abs(second_ms[0] / first_ms[0] - 1),
        "departures": [{"id": name, "position": place} for name, place in runs.departures.items()],
    }


@public
def validate(
    target: ModelLike,
    drafter: ModelLike,
    prompts: Prompts,
    policies: Policies = DEFAULT_POLICIES,
    hardware: ProfileLike | None = None,
    *,
    max_new_tokens: int = 64,
    depth: int | None = None,
    repeats: int = 3,
    field: str | None = None,
    template: str | None = None,
    limit: int | None = None,
    chat: bool | None = None,
    chat_template_kwargs: TemplateArguments = None,
    progress: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Compare each policy's predicted speedup with a live one, and return a table with one row for each policy.

    With no `hardware`, this machine is profiled first. `options` are those of `Pair`. `noise` is the standard deviation
    of the measured speedup between repeats, relative to it. `attrs` holds the profile and the mean errors.
    """
    check_range("--repeats", repeats, 1, 1000)
    settings, parsed = parse_grid(policies), read_prompts(prompts, field=field, template=template, limit=limit)
    profile, pair = None if hardware is None else load_profile(hardware), Pair(target, drafter, **options)
    if pair.sampling.temperature:
        raise SimlabError("Validation compares rounds one by one, so it needs greedy decoding.")
    for policy in settings:
        pair.check(policy, profile or Profile(target_ms=1.0))
    pair.check_timeable()
    trees = trees_among(settings)
    caps = [policy.values.get("k", policy.values.get("max", 64)) for policy in settings if policy not in trees]
    depth = depth or max(1, min(max(caps, default=1), max_new_tokens, MAX_DRAFT_TOKENS))
    encoding = {"chat": chat, "chat_template_kwargs": chat_template_kwargs}
    shapes = [tree.shape for tree in trees]
    trace = pair.record(parsed, max_new_tokens, depth, trees=shapes, progress=progress, **encoding)
    requests = list(trace.requests())
    if profile is None:
        context = max(2, round(np.mean([len(r["prompt"]) + len(r["output"]) / 2 for r in requests])))
        widths = [*(width for width in WIDTHS if width <= depth), depth + 1, *(tree.nodes + 1 for tree in trees)]
        sizes: dict[str, Any] = {"widths": widths, "context": context, "topks": [tree.topk for tree in trees]}
        profile = measure_pair(pair, long_context=0, batch_sizes=(), progress=progress, **sizes)
    predictions = [_predict(pair, trace, policy, profile) for policy in settings]
    announce(note for result, _ in predictions for note in result.notes)

    timed = [
        _LiveRuns(policy, dict(list(result.rounds.groupby("id"))), *np.zeros((2, repeats)))
        for policy, (result, _) in zip(settings, predictions)
    ]
    # Plain decoding runs twice, as every speedup rests on it.
    plain = [_LiveRuns(Static(k=0), {}, *np.zeros((2, repeats))) for _ in range(2)]
    turns, random = timed + plain, np.random.default_rng(0)
    pair.decode("warm-up", requests[0]["prompt"], Static(k=2), min(max_new_tokens, 8))
    with progress_bar("Live runs", repeats * len(requests) * len(turns), progress) as advance:
        for repeat in range(repeats):
            pair.forget()
            for request in requests:
                for index in random.permutation(len(turns)):
                    turns[index].run(pair, request, max_new_tokens, profile, repeat)
                    advance(1)

    table = pd.DataFrame([_row(runs, plain, *prediction) for runs, prediction in zip(timed, predictions)])
    means = {f"mean_{column}": float(table[column].abs().mean()) for column in ("error", "flat_error", "noise")}
    table.attrs = {"profile": profile} | means
    return table
