import numpy as np
import pytest
from conftest import A6000, LIVE, rounds_of
from reference import random_requests

import simlab
from simlab.policies import BUILT_IN
from simlab.policies.specs import parse_grid

OWN = """
from simlab import Policy, scratch

class Budget(Policy):
    doubt: float = 1.0
    max = 12
    spent = scratch(0.0)

    def stop(self, draft):
        self.spent += 1 - draft.confidence
        if self.spent > self.doubt:
            return True

class Listy(Policy):
    doubt = 1.0

    def limit(self, draft):
        self.seen = []
        return 12

    def stop(self, draft):
        self.seen.append(1 - draft.confidence)
        return sum(self.seen) > self.doubt

class Peeks(Policy):
    max = 3

    def stop(self, draft):
        return draft.output[draft.start] != draft.token

class Broken(Policy):
    max = 3

    def stop(self, draft):
        return {}[draft.length]
"""


def test_grids():
    assert [p.k for p in parse_grid("static:k=1..3/8/2")] == [1, 2, 3, 8]
    assert [p.threshold for p in parse_grid("confidence:threshold=0.05..0.95..0.05")] == [n / 20 for n in range(1, 20)]
    assert len(parse_grid(" Confidence: threshold=0.1/0.2 , max=1..5")) == 10
    assert all(repr(simlab.parse_policy(cls().spec).values) == repr(cls().values) for cls in BUILT_IN.values())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("statik:k=3", "Did you mean 'static'"),
        ("confidence:treshold=0.3", "Did you mean 'threshold'"),
        ("static:k=-1", "at least 0"),
        ("static:k=2.5", "whole number"),
        ("static:k=5000", "at most 1024"),
        ("confidence:threshold=nan", "must be a number"),
        ("static:5", "not key=value"),
        ("static:k=1,k=2", "twice"),
        ("static:k=8..1", "upwards"),
        ("confidence:threshold=0.1..0.9", "needs a step"),
        ("confidence:threshold=0..1..1e-30", "100,000"),
        ("confidence:threshold=0..1..0.001,max=1..1000", "100,000"),
        ("static:k=1..4", "simlab sweep"),
        ("recorded", "imported log"),
    ],
)
def test_a_wrong_spec_names_its_cause(run, spec, message):
    assert message in run.error("replay", LIVE, "--policy", spec, "--hardware", A6000)


@pytest.mark.compiled
def test_own_policies_run_compiled_or_interpreted_with_the_same_result(run, write):
    path = write("my.py", OWN)
    compiled, listy = (
        run("replay", LIVE, "--policy", f"{path}:{name}:doubt=0.8", "--hardware", A6000, "--rounds")
        for name in ("Budget", "Listy")
    )
    assert "interpreted" not in compiled.stderr and "runs interpreted" in listy.stderr
    assert compiled.stdout.splitlines()[1:] == listy.stdout.splitlines()[1:]  # The first line names the policy.
    rows = run.json("sweep", LIVE, "--policy", f"{path}:Budget:doubt=0.5/1/2", "--hardware", A6000)["rows"]
    assert rows[0]["mean_drafted"] < rows[1]["mean_drafted"] < rows[2]["mean_drafted"]


def test_mistakes_in_an_own_policy(run, write):
    path = write("my.py", OWN)
    for name, message in (
        ("Peeks", "lacks the signal 'output'"),
        ("Broken", "my.py, line 35: KeyError"),
        ("Budgit", "'Budget'"),
    ):
        assert message in run.error("replay", LIVE, "--policy", f"{path}:{name}", "--hardware", A6000)
    assert "SyntaxError" in run.error("replay", LIVE, "--policy", f"{write('bad.py', 'def (')}:X", "--hardware", A6000)


@pytest.mark.compiled
def test_a_policy_reads_further_signals():
    class Margin(simlab.Policy):
        max = 8

        def stop(self, draft):
            return draft.top_probs[0] - draft.top_probs[1] < draft.bar

    header, requests = random_requests(0)
    for holder in (holder for request in requests for holder in (request, *request["branches"].values())):
        holder |= {"top_probs": [[p, 0] for p in holder["confidence"]], "bar": [0.4] * len(holder["draft"])}
    trace = simlab.Trace.from_requests(header, requests)
    result = simlab.replay(trace, Margin, A6000)
    assert rounds_of(result) == rounds_of(simlab.replay(trace, "confidence:max=8", A6000))
    assert not any("interpreted" in note for note in result.notes)


@pytest.mark.parametrize("factor", [1, 0.5, 2])  # by which a subclass moves the threshold after each round
def test_hf_adaptive_picks_scikit_learns_threshold(factor):
    roc_curve = pytest.importorskip("sklearn.metrics").roc_curve
    from simlab.policies.base import fresh_copy

    random, policy, view = np.random.default_rng(0), fresh_copy(simlab.parse_policy("hf-adaptive")), simlab.Draft()
    scores, labels = [], []
    for _ in range(60):
        drafted = random.random(random.integers(1, 5)).round(2)
        for view.length, view.confidence in enumerate(drafted, 1):
            policy.stop(view)
        view.accepted = int((random.random(len(drafted)) < drafted).cumprod().sum())
        policy.update(view)
        scores += drafted[: view.accepted + 1].tolist()
        labels += ([1] * view.accepted + [0])[: len(drafted)]
        if len(scores) > 5 and len(set(labels)) == 2:
            fpr, tpr, thresholds = roc_curve(labels, scores)
            assert policy.threshold == thresholds[np.argmin(fpr + 3 * (1 - tpr))]
            policy.threshold *= factor


def rescanned_rounds(confidence, right, threshold, cap):
    """hf-adaptive's [start, drafted, accepted], from a whole ROC curve in each round. No draft passes a wrong token."""
    rounds, start, scores, labels = [], 0, [], []
    while start < len(right):
        drafted = accepted = 0
        while drafted < min(cap, len(right) - start - 1):
            at, drafted = start + drafted, drafted + 1
            accepted += right[at]
            scores.append(confidence[at])
            labels.append(right[at])
            if confidence[at] < threshold or not right[at]:
                break
        rounds.append([start, drafted, accepted])
        start += accepted + 1
        if threshold and len(scores) > 5 and 0 < sum(labels) < len(labels):
            cuts, place = np.unique(np.negative(scores), return_inverse=True)
            hits, misses = (np.bincount(place, np.equal(labels, label)).cumsum() for label in (1, 0))
            threshold = -cuts[np.argmin(misses / misses[-1] + 3 * (1 - hits / hits[-1]))]
    return rounds


@pytest.mark.compiled
@pytest.mark.parametrize("seed", range(15))
def test_hf_adaptive_equals_a_rescan_of_the_whole_request(seed):
    random, size = np.random.default_rng(seed), 1200 if seed < 10 else 150
    drawn = random.random(size)
    confidence = [drawn, drawn.round(1), np.sort(drawn), np.sort(drawn)[::-1].round(2), drawn**0.1][seed % 5]
    chances = [confidence, np.linspace(0.2, 1, size) * confidence, 0.3 + 0.5 * (confidence > 0.6)][seed % 3]
    right = (random.random(size) < chances).astype(int).tolist()
    request = {"id": 1, "prompt": [1], "output": [1] * size, "draft": right, "confidence": confidence.tolist()}
    trace = simlab.Trace.from_requests({"eos": [0], "max_new_tokens": size}, [request])  # a wrong token is an EOS
    result = simlab.replay(trace, "hf-adaptive:threshold=0.5,max=4", A6000, compiled=seed < 10)
    assert [own[:3] for own in rounds_of(result)] == rescanned_rounds(confidence, right, 0.5, 4)


def test_cost_aware_follows_the_hardware(live):
    cheap, dear = (simlab.replay(live, "cost-aware", draft_ms=ms, target_ms=50).summary for ms in (0.5, 20))
    assert cheap["mean_drafted"] > 2 * dear["mean_drafted"]


def test_the_listing_has_every_policy_and_parameter(run):
    text = run("policies").stdout
    assert all(cls().spec in text and cls.source in text for cls in BUILT_IN.values())


def test_state_never_leaks_or_rounds_silently(live):
    class Remembers(simlab.Policy):
        lengths = []

        def limit(self, draft):
            self.lengths.append(1)
            return len(self.lengths)

    rounds = simlab.replay(live, Remembers, A6000).rounds
    assert set(rounds[rounds["start"] == 0]["drafted"]) == {1} and Remembers.lengths == []

    class Truncates(simlab.Policy):
        max = 5
        total = 0

        def stop(self, draft):
            self.total += draft.confidence

    with pytest.raises(simlab.SimlabError, match="would drop fractions"):
        simlab.replay(live, Truncates, A6000)

    one, other = Remembers(), Remembers()
    other.undeclared = 2
    with pytest.raises(simlab.SimlabError, match="Two different policies"):
        simlab.sweep(live, [one, other], A6000)


def test_a_helper_cannot_hide_a_biased_drop():
    def low(draft):
        return draft.confidence < 0.5

    class Hidden(simlab.Policy):
        max = 5

        def stop(self, draft):
            return simlab.DROP if low(draft) else False

    header, requests = random_requests(0)
    with pytest.raises(simlab.Unanswerable, match="bias"):
        simlab.replay(simlab.Trace.from_requests(header | {"temperature": 1}, requests), Hidden, A6000)
