"""Slow, plain restatements of the rules, and random traces to try them on."""

from functools import cache

import numpy as np

import simlab

EOS = 0


def random_requests(seed, count=6, budget=24, depth=24, vocabulary=6, right=0.7):
    """Requests with full branches. Outputs end at EOS or at the budget, and wrong drafts may be EOS."""
    random = np.random.default_rng(seed)

    def signals(size):
        confidence = random.random(size).round(2)
        mass = (confidence + (1 - confidence) * random.random(size)).round(3).clip(0.01, 1)
        return {
            "confidence": confidence.tolist(),
            "entropy": (2 * random.random(size)).round(1).tolist(),
            "top10_mass": mass.tolist(),
        }

    def tokens(size, ending):
        drawn = [EOS if random.random() < ending else int(random.integers(1, vocabulary)) for _ in range(size)]
        return drawn[: drawn.index(EOS) + 1] if EOS in drawn else drawn

    requests = []
    for number in range(count):
        output = tokens(budget, 0.5 / budget)
        draft = [
            token if random.random() < right else int((token + random.integers(1, vocabulary)) % vocabulary)
            for token in output
        ]
        branches = {}
        for at, token in enumerate(draft):
            if token != output[at]:
                branch = [] if token == EOS else tokens(depth - 1, 0.05)
                branches[str(at)] = {"draft": branch, **signals(len(branch))}
        prompt = random.integers(0, vocabulary, random.integers(1, 9)).tolist()
        requests.append(
            {
                "id": str(number),
                "prompt": prompt,
                "output": output,
                "draft": draft,
                **signals(len(output)),
                "branches": branches,
            }
        )
    return {"kind": "autoregressive", "eos": [EOS], "max_new_tokens": budget, "depth": depth}, requests


def random_trace(seed, **options):
    return simlab.Trace.from_requests(*random_requests(seed, **options))


def drafter_traces(seed=0, **header):
    """Three drafters' traces of one target's outputs, in two groups. Each is right more often than the one before."""
    common, requests = random_requests(seed, count=8, right=0)
    random, traces = np.random.default_rng(seed), {}
    for name, right in {"a": 0.4, "b": 0.75, "c": 0.85}.items():
        own = []
        for number, request in enumerate(requests):
            fixed = random.random(len(request["output"])) < right
            changes = {
                "group": ["math", "chat"][number % 2],
                "draft": np.where(fixed, request["output"], request["draft"]).tolist(),
                "confidence": random.random(len(fixed)).round(2).tolist(),
                "branches": {at: branch for at, branch in request["branches"].items() if not fixed[int(at)]},
            }
            own.append(request | changes)
        traces[name] = simlab.Trace.from_requests(
            common | {"target": "org/t", "drafter": f"org/{name}"} | header, own, name
        )
    return traces


def shallower(header, requests, depth):
    cut = [
        request
        | {
            "branches": {
                at: {key: values[: depth - 1] for key, values in branch.items()}
                for at, branch in request["branches"].items()
            }
        }
        for request in requests
    ]
    return simlab.Trace.from_requests(header | {"depth": depth}, cut)


def random_profile(seed, dips=True):
    random = np.random.default_rng(seed)
    steps = random.uniform(-3 if dips else 0, 6, 7)
    return simlab.Profile(
        draft_ms=float(random.uniform(0.2, 6)),
        target_ms=30.0,
        verify_ms={width: float(30 + ms) for width, ms in enumerate(np.cumsum(steps), 2)},
        round_overhead_ms=float(random.uniform(0, 2)),
        backlog_ms=float(random.uniform(0, 1)),
        catchup_ms={1: 0.5, 4: 1.0},
        context_tokens=10.0,
        verify_context_ms=0.05,
        draft_context_ms=0.01,
    )


def proposal(header, request, start):
    """What the drafter would propose from `start`, as (token, confidence) pairs, within the budget."""
    found = []
    for at in range(start, len(request["output"])):
        found.append((request["draft"][at], request["confidence"][at]))
        if request["draft"][at] != request["output"][at]:
            branch = request["branches"][str(at)]
            found += zip(branch["draft"], branch["confidence"])
            break
    return found[: header["max_new_tokens"] - start - 1]


def lookup(history, ngram, least, latest, eos):
    for n in range(ngram, least - 1, -1):
        ends = [end for end in range(n, len(history)) if history[end - n : end] == history[-n:]]
        if ends:
            after = history[ends[-1] if latest else ends[0] :]
            return after[: next((index for index, token in enumerate(after) if token in eos), len(after))]
    return []


def matching(draft, output):
    return next((index for index, (a, b) in enumerate(zip(draft, output)) if a != b), min(len(draft), len(output)))


def play(requests, drafting):
    """[start, drafted, accepted, passes] of each round. `drafting(request, start, tail)` gives a draft and its passes."""
    rounds = []
    for request in requests:
        start, tail = 0, []
        while start < len(request["output"]):
            draft, passes = drafting(request, start, tail)
            accepted = matching(draft, request["output"][start:])
            rounds.append([start, len(draft), accepted, passes])
            start, tail = start + accepted + 1, draft[accepted + 1 :]
    return rounds


def round_ms(profile, context, drafted, accepted, passes):
    extra = context - profile.context_tokens
    return (
        passes * (profile.draft_ms + extra * profile.draft_context_ms)
        + float(profile.verify(drafted + 1) + profile.catchup(drafted + 1))
        + extra * profile.verify_context_ms
        + profile.round_overhead_ms
        + min(profile.backlog_ms, profile.draft_ms) * (accepted == passes > 0)
    )


def least_ms(header, request, profile, cap):
    """The least time over every sequence of draft lengths."""

    @cache
    def rest(start):
        if start >= len(request["output"]):
            return 0
        draft, times = [token for token, _ in proposal(header, request, start)][:cap], []
        for length in range(len(draft) + 1):
            accepted = matching(draft[:length], request["output"][start:])
            times.append(
                round_ms(profile, len(request["prompt"]) + start, length, accepted, length) + rest(start + accepted + 1)
            )
        return min(times)

    return rest(0)
