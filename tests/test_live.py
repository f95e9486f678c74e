from collections import Counter

import pytest
from conftest import A6000, check_tokens, rounds_of
from reference import random_profile
from scipy import stats

import simlab
from simlab.policies import BUILT_IN

torch = pytest.importorskip("torch")
from tiny_models import PROMPTS  # noqa: E402

from simlab.live import decoder  # noqa: E402

SPECS = [
    "static:k=0", "static:k=4", "confidence:threshold=0.6", "heuristic:start=1", "hf-adaptive:threshold=0.5",
    "llamacpp:p_min=0.5,min=2", "entropy:threshold=1.1", "failfast:threshold=0.5,step=3,max=9", "product",
    "failfast:threshold=0.6,step=4,reuse=1", "draft-verify:threshold=0.5", "cost-aware", "oracle:max=8",
    "vllm-schedule", "sglang-adaptive", "adaedl", "gammatune", "bandit:max=4", "disco:weights=2;1;0;0;0;0", "calibrated:newest=2;1;0;0;0;0,following=1;0;0;0;0;0",
]  # fmt: skip
TOKENS = 30
PROFILE = random_profile(3, dips=False)


def both_ways(pair, trace, spec):
    """The live rounds, once they are found equal to replay's."""
    policy, rounds = simlab.parse_policy(spec), []
    result = simlab.replay(trace, policy, PROFILE, **pair.decoding)
    pair.forget()
    for request in trace.requests():
        run = pair.decode(request["id"], request["prompt"], policy, TOKENS, PROFILE)
        assert run.tokens == request["output"]
        rounds += [(len(request["prompt"]), item) for item in run.rounds]
    assert result.summary["fidelity"] == "exact"
    assert rounds_of(result) == [[item.start, len(item.draft), item.accepted, item.passes] for _, item in rounds]
    unknown = check_tokens(result, [item for _, item in rounds])
    assert not unknown or pair.decoding.get("schedule") == "async"  # which drafts past the output's end
    return rounds


@pytest.fixture(scope="module")
def recorded(models):
    pair = simlab.Pair(*models.pair())
    return pair, pair.record(PROMPTS, TOKENS, TOKENS)


def test_every_policy_is_covered():
    assert {spec.partition(":")[0] for spec in SPECS} == BUILT_IN.keys() - {"recorded", "tree", "vllm-adaptive"}


@pytest.mark.parametrize("spec", SPECS)
def test_replay_equals_the_live_decoder(recorded, spec):
    rounds = [item for _, item in both_ways(*recorded, spec)]
    assert spec == "static:k=0" or any(item.accepted > 1 for item in rounds)


@pytest.mark.parametrize("spec", ["static:k=4", "heuristic:start=1", "oracle:max=5"])
@pytest.mark.parametrize(
    "lookup", ["lookup:ngram=3", "lookup:ngram=4,min_ngram=2,match=latest", "lookup:match=latest,pad=1"]
)
def test_lookup_equals_the_live_decoder(models, spec, lookup):
    pair = simlab.Pair(models.block_pair("masked")[0], lookup)
    assert any(item.accepted for _, item in both_ways(pair, pair.record(PROMPTS, TOKENS, 1), spec))


@pytest.mark.parametrize("kind", ["mistral", "mamba", "lfm2", "qwen3_5_text", "deepseek_v32", "minimax"])
def test_caches_that_slide_or_hold_a_state(models, kind):
    """A partly accepted draft is one round, with its true count, even where the state must be restored and replayed."""
    pair = simlab.Pair(*models.pair(kind))
    assert any(
        0 < item.accepted < len(item.draft)
        for _, item in both_ways(pair, pair.record(PROMPTS[:3], TOKENS, 4), "static:k=4")
    )


@pytest.mark.parametrize("k", [1, 2, 5])
def test_async_equals_two_threads(models, recorded, k):
    both_ways(simlab.Pair(*models.pair(), schedule="async"), recorded[1], f"static:k={k}")


def test_an_own_policy_runs_live(models):
    class Margin(simlab.Policy):
        max = 6

        def stop(self, draft):
            return draft.top_probs[0] - draft.top_probs[1] < 0.3

    pair = simlab.Pair(*models.pair(), keep_top=2)
    assert len({len(item.draft) for _, item in both_ways(pair, pair.record(PROMPTS, TOKENS, 6), Margin())}) > 3


@pytest.mark.parametrize("back_end", ["fast-dllm", "masked"])
@pytest.mark.parametrize("cache_reuse", [True, False])
def test_block_drafters(models, back_end, cache_reuse):
    pair = simlab.Pair(
        *models.block_pair(back_end), block_size=8, sub_block_size=4, unmask_threshold=0.6, cache_reuse=cache_reuse
    )
    trace = pair.record(PROMPTS, TOKENS, TOKENS)
    static = both_ways(pair, trace, "static:k=6")
    assert any((prompt + item.start) % 8 + item.accepted > 8 for prompt, item in static), (
        "none crossed a block boundary"
    )
    fired = False
    for threshold in (0.5, 0.7, 0.9):
        plain, reused = (
            both_ways(pair, trace, f"failfast:threshold={threshold},step=3,max=15,reuse={on}") for on in (0, 1)
        )
        fired |= plain != reused
    assert fired
    for spec in ("confidence:threshold=0.6", "llamacpp:p_min=0.6,min=2", "oracle:max=12"):
        both_ways(pair, trace, spec)
    table = simlab.sweep(
        trace, ["oracle:max=12", "static:k=1..12", "confidence:max=12"], PROFILE, cache_reuse=cache_reuse
    )
    assert table["speedup"].idxmax() == 0


SAMPLES = 1200
SAMPLING = {"temperature": 1.3, "top_k": 8, "top_p": 0.95}


def homogeneous(first, second):
    """The p-value that two tallies come from one distribution, with rare outcomes pooled."""
    common = [key for key in first | second if first[key] + second[key] >= 20]
    table = [
        [tally[key] for key in common] + [1 + tally.total() - sum(tally[key] for key in common)]
        for tally in (first, second)
    ]
    return stats.chi2_contingency(table).pvalue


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


def test_generate_and_validate_from_the_command_line(models, run, write, tmp_path):
    pair = ["--target", models.path(), "--drafter", models.path("llama", 0.08)]
    text = run("generate", *pair, "--prompt", PROMPTS[2], "--max-new-tokens", 20).stdout
    assert text.count("[-") > 1 and "tokens/s; prefill" in text and "The output is the same" in text
    run(
        "profile",
        *pair,
        "--out",
        "p.toml",
        "--repeats",
        2,
        "--context",
        16,
        "--long-context",
        64,
        "--widths",
        "2/4/9",
        "--batch-sizes",
        2,
    )
    profile = simlab.load_profile("p.toml")
    assert (
        list(profile.verify_ms) == [2, 4, 9] and profile.batch[2].draft_ms > 0 and (tmp_path / "p-curve.png").exists()
    )
    arguments = [*pair, "--prompts", write("p.txt", "\n".join(PROMPTS)), "--max-new-tokens", 12, "--repeats", 2]
    results = run.json("validate", *arguments, "--policy", "static:k=2", "--policy", "confidence", "--plot", "v.png")[
        "results"
    ]
    assert [row["rounds_match"] for row in results] == [True, True] and all(
        row["measured_speedup"] > 0 for row in results
    )
    # With a profile given, the prediction is replay's, whatever the clock says.
    row = run.json("validate", *arguments, "--policy", "static:k=2", "--hardware", A6000)["results"][0]
    trace = simlab.record(*models.pair(), PROMPTS, max_new_tokens=12)
    assert row["predicted_speedup"] == pytest.approx(simlab.replay(trace, "static:k=2", A6000).speedup)


def test_a_target_that_overflows_is_refused_and_not_timed(models):
    """Every argmax of NaN is the same token, so it would pass for a run whose drafts are all accepted."""
    target = simlab.Model(models.path())
    target.module.lm_head.weight.fill_(torch.nan)
    for attempt in (simlab.generate, simlab.record):
        with pytest.raises(simlab.SimlabError, match="target's logits overflowed"):
            attempt(target, target, PROMPTS[:1], max_new_tokens=4)


def test_a_departure_from_the_recording_is_placed(models, monkeypatch):
    judge = decoder.Decoder._judge

    def flipped(self, logits, draft, room):
        emitted, matches = judge(self, logits, draft, room)
        return ([4 + (emitted[0] == 4)], 0) if room == 1 else (emitted, matches)

    monkeypatch.setattr(decoder.Decoder, "_judge", flipped)
    table = simlab.validate(*models.pair(), PROMPTS[:1], "static:k=0", A6000, max_new_tokens=3, repeats=1)
    assert table["departures"][0] == [{"id": "1", "position": 2}] and not table["rounds_match"][0]


@pytest.mark.parametrize(("drafter", "draft_ms"), [(None, 0.5), (None, 12), ("lookup:ngram=2", 1)])
def test_the_transformers_snippet_yields_the_predicted_rounds(models, drafter, draft_ms):
    target, assistant = simlab.Model(models.path()), simlab.Model(models.path("llama", 0.08))
    trace = simlab.record(target, assistant, PROMPTS, max_new_tokens=TOKENS, depth=TOKENS)
    advice = simlab.recommend(trace, None, "transformers", draft_ms=draft_ms, target_ms=50, drafter=drafter)
    exec(advice.settings, {"model": target.module, "assistant_model": assistant.module})
    passes, helper = [], {} if drafter else {"assistant_model": assistant.module}
    target.module.register_forward_pre_hook(lambda *_: passes.append(1))
    for request, row in zip(
        trace.requests(), simlab.replay(trace, advice.policy, A6000, drafter=drafter).requests.itertuples()
    ):
        passes.clear()
        target.module.generate(torch.tensor([request["prompt"]]), max_new_tokens=TOKENS, do_sample=False, **helper)
        assert len(passes) == row.rounds
