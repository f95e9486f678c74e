"""Sampled recordings and sampled live runs have one distribution, which is the target's."""

from collections import Counter

import pytest
from conftest import A6000
from live_checks import homogeneous
from scipy import stats

import simlab

torch = pytest.importorskip("torch")
from simlab.recording.live import decoder  # noqa: E402

SAMPLES = 500  # The last test shows that this many reveal a wrong rule.
SAMPLING = {"temperature": 1.3, "top_k": 8, "top_p": 0.95}


@pytest.fixture(scope="module")
def sampled(models):
    pair = simlab.Pair(models.pair()[0], simlab.Model(models.path("llama", 0.25)), **SAMPLING)
    trace = pair.record([{"prompt": [5, 6]}] * SAMPLES, 4, 3, batch_size=200)
    rounds = simlab.replay(trace, "confidence:threshold=0.3,max=3", A6000).rounds
    first = rounds[rounds["start"] == 0]
    return pair, Counter(zip(first["drafted"], first["accepted"])), trace


def sample_live(pair):
    policy = simlab.parse_policy("confidence:threshold=0.3,max=3")
    runs = [pair.decode(str(number), [5, 6], policy, 4) for number in range(SAMPLES)]
    return Counter((len(run.rounds[0].draft), run.rounds[0].accepted) for run in runs), Counter(
        tuple(run.tokens[:2]) for run in runs
    )


def target_fit(pair, openings):
    """The p-value that these first two tokens come from the target, under transformers' own warpers."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    def after(tokens):
        logits = pair.target.module(torch.tensor([tokens])).logits[:, -1]
        for warper in (TemperatureLogitsWarper(1.3), TopKLogitsWarper(8), TopPLogitsWarper(0.95)):
            logits = warper(None, logits)
        return logits.softmax(-1)[0].tolist()

    odds = {(a, b): p * q for a, p in enumerate(after([5, 6])) if p and a != 1 for b, q in enumerate(after([5, 6, a]))}
    likely = [key for key, p in odds.items() if p * SAMPLES >= 10]
    seen, expected = [openings[key] for key in likely], [odds[key] * SAMPLES for key in likely]
    return stats.chisquare([*seen, SAMPLES - sum(seen)], [*expected, SAMPLES - sum(expected)]).pvalue


def test_sampled_traces_match_live_sampling_which_keeps_the_targets_distribution(sampled):
    pair, replayed, trace = sampled
    rounds, openings = sample_live(pair)
    assert homogeneous(replayed, rounds) > 0.01
    assert target_fit(pair, openings) > 0.01
    assert target_fit(pair, Counter(tuple(request["output"][:2]) for request in trace.requests())) > 0.01


def test_that_test_fails_for_a_wrong_acceptance_rule(sampled, monkeypatch):
    monkeypatch.setattr(decoder, "keeps", lambda p, q, token, chance: bool(chance * q[token] < 2 * p[token]))
    rounds, openings = sample_live(sampled[0])
    assert homogeneous(sampled[1], rounds) < 1e-4 and target_fit(sampled[0], openings) < 1e-4
