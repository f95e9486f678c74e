"""Prediction beside measurement. The prediction comes from a trace and a profile alone, made before any timed run."""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd

from simlab import compiling
from simlab.errors import SimlabError, SimlabWarning, checks_options
from simlab.hardware.profile import Profile, ProfileLike, load_profile
from simlab.limits import MAX_DRAFT_TOKENS, check_range
from simlab.live.pair import Generation, Pair, first_difference
from simlab.live.profiler import WIDTHS, measure_pair
from simlab.models.model import ModelLike
from simlab.policies import Setting, Static, Tree
from simlab.policies.specs import Policies, parse_grid
from simlab.policies.traits import role_of, traits
from simlab.policies.tree import tree_shape
from simlab.progress import progress as progress_bar
from simlab.prompts import Prompts, read_prompts
from simlab.sweeps.replay import Replay, replay
from simlab.tokens import TemplateArguments
from simlab.traces import Trace

DEFAULT_POLICIES = ("static:k=1/2/4/8", "confidence", "heuristic")


def _hook_ms(trace: Trace, policy: Setting, profile: Profile, options: dict[str, Any]) -> float:
    """What the policy's own Python costs a round: its interpreted replay, less its compiled one."""

    def timed(compiled: bool) -> tuple[float, int]:
        began = time.perf_counter()
        rounds = replay(trace, policy, profile, compiled=compiled, **options).summary["rounds"]
        return 1000 * (time.perf_counter() - began), rounds

    if role_of(policy) != "dynamic":
        return 0.0
    with compiling.always():
        (own_ms, rounds), (idle_ms, _) = (min(timed(compiled) for _ in range(3)) for compiled in (False, True))
    never_compiles = any("runs interpreted" in note for note in replay(trace, policy, profile, **options).notes)
    return max(own_ms - idle_ms * (not never_compiles), 0) / rounds


def _predict(pair: Pair, trace: Trace, policy: Setting, profile: Profile) -> tuple[Replay, dict[str, float]]:
    options = pair.decoding
    result = replay(trace, policy, profile, **options)
    with warnings.catch_warnings(action="ignore", category=SimlabWarning):
        hook_ms, summary = _hook_ms(trace, policy, profile, options), result.summary
        flat = replay(trace, policy, profile.flattened(), **options).speedup
    speedup = summary["baseline_ms"] / (summary["total_ms"] + hook_ms * summary["rounds"])
    return result, {"predicted_speedup": speedup, "flat_speedup": flat, "policy_overhead_ms": hook_ms}


def same_rounds(run: Generation, predicted: pd.DataFrame) -> bool:
    live = [[round_.start, len(round_.draft), round_.accepted, round_.passes] for round_ in run.rounds]
    return live == predicted[["start", "drafted", "accepted", "passes"]].to_numpy().tolist()


@checks_options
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
    """One row a policy. With no `hardware`, this machine is profiled first. `options` are those of `Pair`.

    `noise` is the standard deviation of the measured speedup between repeats, relative to it. `attrs` holds the
    profile and the mean errors.
    """
    check_range("--repeats", repeats, 1, 1000)
    settings, found = parse_grid(policies), read_prompts(prompts, field=field, template=template, limit=limit)
    profile, pair = None if hardware is None else load_profile(hardware), Pair(target, drafter, **options)
    if pair.sampling.temperature:
        raise SimlabError("Validation compares rounds one by one, so it needs greedy decoding.")
    for policy in settings:
        pair.check(policy, profile or Profile(target_ms=1.0))
    trees = [policy for policy in settings if isinstance(policy, Tree)]
    caps = [policy.values.get("k", policy.values.get("max", 64)) for policy in settings if policy not in trees]
    depth = depth or max(1, min(max(caps, default=1), max_new_tokens, MAX_DRAFT_TOKENS))
    encoding = {"chat": chat, "chat_template_kwargs": chat_template_kwargs}
    trace = pair.record(found, max_new_tokens, depth, trees=[*map(tree_shape, trees)], progress=progress, **encoding)
    requests = list(trace.requests())
    if profile is None:
        context = max(2, round(np.mean([len(r["prompt"]) + len(r["output"]) / 2 for r in requests])))
        widths = [*(width for width in WIDTHS if width <= depth), depth + 1, *(tree.nodes + 1 for tree in trees)]
        sizes: dict[str, Any] = {"widths": widths, "context": context, "topks": [tree.topk for tree in trees]}
        profile = measure_pair(pair, long_context=0, batch_sizes=(), progress=progress, **sizes)
    predictions = [_predict(pair, trace, policy, profile) for policy in settings]
    expected = [dict(list(result.rounds.groupby("id"))) for result, _ in predictions]

    # Plain decoding takes part twice, as every speedup rests on it.
    runners = [*settings, Static(k=0), Static(k=0)]
    decode_ms, tokens = np.zeros((2, repeats, len(runners)))
    matches, departures = [True] * len(settings), [{} for _ in runners]  # type: ignore[var-annotated]
    live_rounds, random = np.zeros(len(runners), int), np.random.default_rng(0)
    pair.decode("warm-up", requests[0]["prompt"], Static(k=2), min(max_new_tokens, 8))
    with progress_bar("Live runs", repeats * len(requests) * len(runners), progress) as advance:
        for repeat, request in ((repeat, request) for repeat in range(repeats) for request in requests):
            if request is requests[0]:
                pair.forget()
            for index in random.permutation(len(runners)):
                policy, name = runners[index], request["id"]
                policy = pair.scripted(expected[index][name]) if traits(policy).planned else policy
                run = pair.decode(name, request["prompt"], policy, max_new_tokens, profile)
                decode_ms[repeat, index] += run.decode_ms
                tokens[repeat, index] += len(run.tokens)
                live_rounds[index] += len(run.rounds) * (repeat == 0)
                if index < len(settings):
                    matches[index] &= same_rounds(run, expected[index][name])
                if (place := first_difference(run.tokens, request["output"])) is not None:
                    departures[index][name] = place
                advance(1)

    token_ms = decode_ms / tokens
    plain_ms = token_ms[:, len(settings) :].mean(1)
    rows = []
    for index, (result, predicted) in enumerate(predictions):
        measured, each = plain_ms.mean() / token_ms[:, index].mean(), plain_ms / token_ms[:, index]
        rows.append(
            {"policy": settings[index].spec, "fidelity": result.summary["fidelity"]}
            | {"rounds_match": matches[index] and not departures[index]}
            | {"predicted_rounds": result.summary["rounds"], "measured_rounds": int(live_rounds[index])}
            | predicted
            | {"measured_speedup": measured, "error": predicted["predicted_speedup"] / measured - 1}
            | {"flat_error": predicted["flat_speedup"] / measured - 1}
            | {"noise": each.std(ddof=1) / measured if repeats > 1 else abs(token_ms[0, -1] / token_ms[0, -2] - 1)}
            | {"departures": [{"id": name, "position": place} for name, place in departures[index].items()]}
        )
    table = pd.DataFrame(rows)
    table.attrs = {"profile": profile} | {
        f"mean_{c}": float(table[c].abs().mean()) for c in ("error", "flat_error", "noise")
    }
    return table
