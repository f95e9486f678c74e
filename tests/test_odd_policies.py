"""Seeded, generated policies: compiled, interpreted and live runs agree, or all are refused."""

import random

import pytest
from conftest import rounds_of
from reference import random_profile

import simlab

pytest.importorskip("torch")
from tiny_models import PROMPTS

TOKENS = 14
PROFILE = random_profile(3, dips=False).model_copy(update={"signal_ms": 0.7})
# The live decoder's signals differ from the recorded ones in their last bits, so policies see them rounded.
NUMBERS = [
    "draft.start", "draft.length", "draft.accepted", "draft.passes", "draft.remaining", "draft.context", "draft.token",
    "int(draft.confidence * 7)", "math.floor(draft.entropy * 3)", "(draft.top10_mass > 0.9)", "draft.draft_ms",
    "draft.round_ms[draft.length]", "self.knob", "self.kept", "self.count", "self.passing", "self.seen[draft.start]",
    "WEIGHTS[draft.length % 3]", "WEIGHTS[-1]", "SCALE", "0", "1", "2", "3", "-2", "0.5", "2.5", "True",
]  # fmt: skip
WILD = ["random.random() * 5", "helper(draft)", "len(self.notes)", "2 ** 70", "math.inf", "self.seen[-1]", "WEIGHTS[draft.start]", "1 / draft.accepted"]  # fmt: skip
FORMS = [
    "({} + {})", "({} - {})", "({} * {})", "({} // (1 + abs({})))", "({} % (2 + abs({})))", "({} / 3 + {})", "min({}, {})",
    "max({}, {})", "(({} > 1) * {})", "({} if draft.start % 2 else {})", "({} or {})", "({} and {})", "(abs({}) ** 0.5 - {})",
    "round(0.5 * {} + {})", "(-{} // 2 + {})", "int(np.log1p(abs(1.5 * {})) + {})",
]  # fmt: skip


def odd_policy(seed):
    """Even seeds keep to what compiles. Odd ones also reach outside, overflow, and fail."""
    draw = random.Random(seed)

    def number(depth=2):
        if depth and draw.random() < 0.7:
            return draw.choice(FORMS).format(number(depth - 1), number(depth - 1))
        return draw.choice(WILD if seed % 2 and draw.random() < 0.12 else NUMBERS)

    def change():
        return draw.choice([
            f"self.kept = {number()} % 5", f"self.count += {number()} % 3", f"self.passing = {number()} % 4",
            f"self.seen[draft.start + 1] = {number()} % 6", f"self.kept, self.count = self.count % 4, {number()} % 4",
            f"for turn in range(draft.length):\n            self.kept = (self.kept + turn + {number(1)}) % 3",
            "self.notes.append(1)" if seed % 2 else "pass",
        ])  # fmt: skip

    verdict = draw.choice(["True", "0.5", "simlab.DROP", "AGAIN", "7", "-1"])
    hooks = {
        "stop": f"if {number()} > {number()}:\n            return {verdict}",
        "shortest": f"return {number()} % 2.5",
        "update": change(),
    }
    hooks = {name: body for name, body in hooks.items() if draw.random() < 0.7} | {"limit": f"return 2 + {number()}"}
    return f"""
import math, random
import numpy as np
import simlab
from simlab import REUSE as AGAIN

WEIGHTS, SCALE = np.array([0.5, 2.0, -1.0]), {draw.choice([3, 1.5])}

def helper(draft):
    return int(draft.confidence * 5)

class Odd(simlab.Policy):
    knob = {draw.choice([2, 0.5])}
    kept, passing, seen, notes = simlab.state(1.0), simlab.scratch(0.0), simlab.buffer(), []
    count: int = simlab.state(0)
""" + "".join(f"\n    def {name}(self, draft):\n        {change()}\n        {body}\n" for name, body in hooks.items())


@pytest.fixture(scope="module")
def recorded(models):
    pair = simlab.Pair(*models.pair(), seed=5)
    return pair, pair.record(PROMPTS[:3], TOKENS, TOKENS)


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except simlab.SimlabError:
        return None


def decode(pair, trace, policy):
    return [pair.decode(request["id"], request["prompt"], policy, TOKENS, PROFILE) for request in trace.requests()]


@pytest.mark.compiled
def test_all_paths_agree(recorded, write):
    pair, trace = recorded
    compiled = answered = 0
    for seed in range(14):
        source = odd_policy(seed)
        policy = simlab.parse_policy(str(write(f"odd{seed}.py", source)))
        fast, slow = (outcome(simlab.replay, trace, policy, PROFILE, compiled=way, seed=5) for way in (True, False))
        live = outcome(decode, pair, trace, policy)
        assert (fast is None) == (slow is None) == (live is None), source
        if live:
            rounds = [[item.start, len(item.draft), item.accepted, item.passes] for run in live for item in run.rounds]
            assert rounds_of(fast) == rounds_of(slow) == rounds and fast.summary == slow.summary, source
            answered += 1
            compiled += not any(note.code == "interpreted" for note in fast.notes)
    assert compiled >= 5 and answered > compiled
