"""Prompts count: in the verdict, which includes their prefill, and at another length with --context."""

import pytest
from conftest import A6000, LIVE
from reference import random_profile, random_requests

import simlab
from simlab.simulation.sweeps import ladders

GGUF, NATIVE = "smollm2-1.7b-135m-gguf", "cpu-llamacpp-native-smollm2-1.7b"
FIGURES = ["speedup", "mean_speedup", "total_ms", "baseline_ms", "prefill_ms"]


def lengthened(header, requests, tokens):
    padded = [request | {"prompt": [1] * (tokens - len(request["prompt"])) + request["prompt"]} for request in requests]
    return simlab.Trace.from_requests(header, padded)


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"with_prefill": True}, {"schedule": "async"}])
def test_a_context_prices_as_prompts_of_that_length_do(options):
    header, requests = random_requests(5)
    profile = random_profile(5).model_copy(update={"prefill_token_ms": 0.2, "draft_prefill_token_ms": 0.05})
    policies = ["static:k=0/3", "confidence", "oracle:max=5", "disco"]
    asked, truth = (
        simlab.sweep(trace, policies, profile, skip_unanswerable=True, context=context, **options)
        for trace, context in (
            (simlab.Trace.from_requests(header, requests), 4000),
            (lengthened(header, requests, 4000), None),
        )
    )
    exact = asked["family"] != "disco"  # Its folds follow the prompts' tokens, which the padding changes.
    assert asked[exact][FIGURES].equals(truth[exact][FIGURES]) and asked["baseline_ms"].equals(truth["baseline_ms"])


@pytest.mark.compiled
def test_a_ladder_is_priced_at_the_context_too(monkeypatch):
    monkeypatch.setattr(ladders, "_LEAST_WORK", 0)
    trace, grid = simlab.Trace.from_requests(*random_requests(6)), "confidence:threshold=0.1..0.9..0.1,max=2/5"
    fast, slow = (simlab.sweep(trace, grid, random_profile(6), context=900, compiled=on) for on in (True, False))
    assert fast[FIGURES].equals(slow[FIGURES])


def test_an_estimate_at_a_context_follows_the_closed_form():
    profile = simlab.Profile(
        draft_ms=1, target_ms=10, context_tokens=100, verify_context_ms=0.01, draft_context_ms=0.005
    )
    row = simlab.estimate(0.5, profile, max_k=1, context=1100).iloc[0]
    assert (row["round_ms"], row["speedup"]) == pytest.approx((20 + 6, 1.5 * 20 / 26))


@pytest.mark.parametrize(
    "command",
    [
        ("replay", LIVE, "--policy", "static"),
        ("sweep", LIVE, "--policy", "static"),
        ("load", LIVE, "--policy", "static", "--concurrency", 1),
        ("recommend", LIVE, "--engine", "vllm"),
        ("estimate", "--acceptance", 0.7),
    ],
    ids=lambda command: command[0],
)
def test_each_command_says_that_it_prices_an_untimed_context(run, command):
    assert "a context of 32,0" in run(*command, "--hardware", A6000, "--context", 32000).stderr
    assert "--context must" in run.error(*command, "--hardware", NATIVE, "--context", 0)


@pytest.mark.compiled
@pytest.mark.parametrize("with_prefill", [False, True])
def test_long_prompts_that_cost_the_drafter_more_than_it_saves_are_a_loss(with_prefill):
    short = simlab.load_trace(GGUF)
    trace = lengthened(short.header.fields(), short.requests(), 2000)
    advice = simlab.recommend(trace, NATIVE, "llamacpp", with_prefill=with_prefill)
    assert not advice.speculate and advice.speedup_with_prefill == 1
    assert "0.94x (0.93 to 0.95) over whole requests. It decodes at 1.46x" in advice.reason


def test_the_speedup_leaves_out_the_prefill_that_stands_beside_it():
    advice = simlab.recommend(GGUF, NATIVE, "mlx")
    alone, whole = (simlab.replay(GGUF, advice.policy, NATIVE, engine="mlx", with_prefill=on) for on in (False, True))
    assert advice.speculate and 1 < whole.speedup < alone.speedup
    assert (advice.speedup, advice.speedup_with_prefill) == pytest.approx((alone.speedup, whole.speedup))
    assert simlab.recommend(LIVE, A6000, "mlx").speedup_with_prefill is None
