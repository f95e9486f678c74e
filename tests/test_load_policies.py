"""Users' policies under load."""

import time

import numpy as np
import pytest
from conftest import LIVE
from load_cases import SERVER, times_of
from reference import random_trace

import simlab

LOAD = {"concurrency": 5, "requests": 30, "seeds": 1}


class Halving(simlab.Policy):
    """It has every kind of state, so that one request's would show in another's rounds."""

    max: int = 12
    streak: int = simlab.state(0)
    alive = simlab.scratch(1.0)
    seen = simlab.buffer()
    rounds = simlab.memory(0.0)

    def limit(self, draft):
        return (self.max + self.streak + draft.accepted + self.rounds % 2) // draft.batch_size

    def stop(self, draft):
        self.alive *= draft.confidence
        self.seen[draft.start + draft.length] = draft.entropy
        return self.alive < 0.05 * self.seen[draft.start] or draft.token == 3

    def update(self, draft):
        self.streak = self.streak + 1 if self.alive > 0.2 else 0
        self.rounds += 1


@pytest.mark.compiled
def test_compiled_and_interpreted_agree():
    trace = random_trace(0)
    compiled, interpreted = (simlab.load(trace, Halving, SERVER, compiled=how, **LOAD) for how in (True, False))
    assert not any("interpreted" in note for note in compiled.notes)
    assert times_of(compiled) == pytest.approx(times_of(interpreted))


def size_of(draft):
    return draft.batch_size


class ThroughAHelper(simlab.Policy):
    def limit(self, draft):
        return 12 // size_of(draft)


@pytest.mark.parametrize("size", [1, 4])
def test_a_helper_sees_the_batch_size_too(live, size):
    fixed = f"static:k={12 // size}"
    ours, theirs = (simlab.replay(live, policy, SERVER, batch_size=size).speedup for policy in (ThroughAHelper, fixed))
    assert ours == theirs
    one = live.take([0])  # its copies stay in step, so the batch is always full
    ours, theirs = (
        simlab.load(one, own, SERVER, concurrency=size, requests=8).speedup for own in (ThroughAHelper, fixed)
    )
    assert ours == theirs


class Evenly(simlab.Policy):
    max: int = 8
    budget: int = 8

    def share_budget(self, batch):
        return np.full(len(batch.lengths), self.budget // len(batch.lengths))


def test_a_shared_budget_is_verified_and_all_that_was_drafted_is_paid_for(live):
    one, load = live.take([0]), {"concurrency": 4, "requests": 4, "seeds": 1}
    shared, fixed = (simlab.load(one, policy, SERVER, **load).summary for policy in (Evenly, "static:k=2"))
    assert (shared["tokens_per_round"], shared["mean_drafted"]) == (fixed["tokens_per_round"], fixed["mean_drafted"])
    assert shared["passes_per_round"] > 7 and shared["speedup"] < fixed["speedup"]
    assert simlab.load(live, Evenly, SERVER, drafter="lookup", **LOAD).summary["mean_drafted"] > 0


def sure_tokens(batch):
    return (np.cumprod(batch.confidence, axis=1) > 0.5).sum(1)


class Sure(simlab.Policy):
    max: int = 8

    def share_budget(self, batch):
        return sure_tokens(batch)


class SureAlone(simlab.Policy):
    max: int = 8
    alive = simlab.scratch(1.0)

    def stop(self, draft):
        self.alive *= draft.confidence
        return simlab.DROP if self.alive <= 0.5 else False


@pytest.mark.compiled
def test_the_hook_sees_each_drafts_confidences(live):
    shared, alone = (simlab.load(live, policy, SERVER, compiled=False, **LOAD).summary for policy in (Sure, SureAlone))
    assert (shared["mean_drafted"], shared["acceptance_rate"]) == (alone["mean_drafted"], alone["acceptance_rate"])


class Calm(simlab.Policy):
    max: int = 8

    def share_budget(self, batch):
        assert batch.last_entropy.shape == batch.entropy.shape == batch.confidence.shape
        return np.cumprod(batch.entropy < 1.5, axis=1).sum(1)


class CalmAlone(simlab.Policy):
    max: int = 8

    def stop(self, draft):
        return simlab.DROP if draft.entropy >= 1.5 else False


def test_the_hook_sees_any_signal_of_a_token(live):
    shared, alone = (simlab.load(live, policy, SERVER, **LOAD).summary for policy in (Calm, CalmAlone))
    assert (shared["mean_drafted"], shared["acceptance_rate"]) == (alone["mean_drafted"], alone["acceptance_rate"])
    for name, message in (("entropi", "Did you mean 'entropy'"), ("start", "A batch has no 'start'")):
        misread = type("Misread", (Evenly,), {"share_budget": lambda self, batch, name=name: getattr(batch, name)})
        with pytest.raises(simlab.SimlabError, match=message):
            simlab.load(live, misread, SERVER, **LOAD)


class Short(Evenly):
    def share_budget(self, batch):
        return [1]


class Broken(Evenly):
    def share_budget(self, batch):
        return 1 / 0


class Clocked(simlab.Policy):
    def limit(self, draft):
        return time.perf_counter_ns() // 1000 % 7 + draft.batch_size


@pytest.mark.parametrize(
    ("trace", "policy", "options", "message"),
    [
        (LIVE, Short, {}, "for each of the batch's 5 requests"),
        (LIVE, Broken, {}, "ZeroDivisionError"),
        (LIVE, Clocked, {}, "would not repeat"),
        (LIVE, "oracle", {}, "bounds nothing under load"),
        (LIVE, "vllm-schedule", {"drafter": "suffix"}, "one request at a time"),
        (LIVE, "vllm-adaptive", {"drafter": "lookup"}, "lacks the signal 'confidence'"),
        (LIVE, "vllm-adaptive:k=50", {}, "past the recorded depth"),
        (LIVE, "vllm-schedule:sizes=4;2,lengths=1;1", {}, "rising sizes"),
        (LIVE, "sglang-adaptive:start=2", {}, "must be one of"),
        (LIVE, "static", {"schedule": "async"}, "does not go with load"),
        (LIVE, "static", {"batch_size": 2}, "does not go with load"),
        ("smollm2-360m-135m-sampled", "vllm-adaptive", {}, "bias the output"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(trace, policy, options, message):
    with pytest.raises(simlab.SimlabError, match=message):
        simlab.load(trace, policy, SERVER, **LOAD, **options)


def test_a_shared_budget_runs_only_under_load(live):
    with pytest.raises(simlab.Unanswerable, match="only `simlab load` runs"):
        simlab.replay(live, "vllm-adaptive", SERVER, batch_size=4)
