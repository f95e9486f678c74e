"""`recommend`, and the flags that each engine is given."""

import json
import re
import shlex

import pytest
from conftest import A6000, LIVE

import simlab
from simlab.engines.base import ENGINES, Drafting


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "llamacpp", "vllm", "sglang", "mlx"])
def test_recommendations_stay_within_the_engine(run, engine):
    name = "my drafter; rm -rf $HOME'" + ".gguf" * (engine == "llamacpp")
    result = run.json("recommend", LIVE, "--hardware", A6000, "--engine", engine, "--drafter-model", name)
    policy = simlab.parse_policy(result["policy"])
    assert result["speedup"] == simlab.replay(LIVE, policy, A6000, engine=engine).speedup
    assert result["speedup_low"] < result["speedup"] < result["speedup_high"] and result["verdict"] == "pays"
    assert any("another engine" in note for note in result["notes"]) == (engine != "vllm")
    if engine != "transformers":
        words = shlex.split(result["settings"])
        assert policy.name == ("llamacpp" if engine == "llamacpp" else "static")
        assert name in words or json.loads(words[1])["model"] == name
    if engine == "sglang":
        assert words[words.index("--speculative-num-draft-tokens") + 1] == str(policy.k + 1)


def test_vllms_ngram_flags_are_priced_by_vllms_own_rule(live):
    steep = simlab.Profile(target_ms=10.0, verify_ms={2: 13.0, 4: 19.0})
    padded = "lookup:ngram=4,min_ngram=1,match=latest,pad=1"
    for profile in (A6000, steep):
        result = simlab.recommend(live, profile, "vllm", drafter="lookup:ngram=4")
        assert result.speedup == simlab.replay(live, result.policy, profile, drafter=padded, engine="vllm").speedup
        assert any(padded in note for note in result.notes)
    assert not result.speculate and simlab.replay(live, "static:k=1", steep, drafter="lookup:ngram=4").speedup > 1
    config = json.loads(shlex.split(simlab.recommend(live, A6000, "vllm", drafter=padded).settings)[1])
    assert (config["method"], config["prompt_lookup_min"], config["prompt_lookup_max"]) == ("ngram", 1, 4)


@pytest.mark.parametrize(
    ("engine", "drafter"), [("mlx", "lookup"), ("sglang", "lookup"), ("transformers", "lookup:pad=1")]
)
def test_lookup_is_refused_where_the_engine_has_another_rule(live, engine, drafter):
    with pytest.raises(simlab.SimlabError, match=engine):
        simlab.recommend(live, A6000, engine, drafter=drafter)


def test_a_trace_is_not_passed_off_as_another_method(run):
    assert "--drafter lookup" in run.error(
        "recommend", LIVE, "--hardware", A6000, "--engine", "vllm", "--method", "ngram"
    )


def test_a_recording_notes_both_vocabularies(models):
    target, drafter = models.pair("llama")
    header = simlab.record(target, drafter, ["a b c"], max_new_tokens=2, depth=1).header
    assert (header.get("target_vocab_size"), header.get("drafter_vocab_size")) == (
        target.vocab_size,
        drafter.vocab_size,
    )


@pytest.mark.parametrize(
    ("engine", "drafting", "flags"),
    [
        ("llamacpp", Drafting("dspark", "a/b"), "--spec-type draft-dspark -md b.gguf --spec-draft-n-max 4 "),
        ("llamacpp", Drafting("mtp", "own.gguf"), "--spec-type draft-mtp -md own.gguf --spec-draft-n-max 4 "),
        ("llamacpp", Drafting("mtp", "mtp"), "--spec-type draft-mtp --spec-draft-n-max 4 "),
        ("llamacpp", Drafting("ngram-map-k"), "--spec-type ngram-map-k --spec-ngram-map-k-size-m 4"),
        ("llamacpp", Drafting("ngram-simple"), "--spec-ngram-simple-size-m 4 --spec-ngram-simple-size-n 4"),
        ("vllm", Drafting("suffix"), '{"method": "suffix", "num_speculative_tokens": 4}'),
        ("vllm", Drafting("dflash2", "m"), '{"method": "dflash", "model": "m", "num_speculative_tokens": 4}'),
        ("vllm", Drafting("ngram", ngram_sizes=(2, 5)), '"prompt_lookup_min": 2, "prompt_lookup_max": 5'),
        ("sglang", Drafting("dflash", "m"), "DFLASH --speculative-draft-model-path m --speculative-num-draft-tokens 5"),
        ("sglang", Drafting("dspark", "m"), "--speculative-dspark-block-size 4 --speculative-num-draft-tokens 5"),
        ("sglang", Drafting("ngram"), "--speculative-algorithm NGRAM --speculative-num-draft-tokens 5"),
        ("sglang", Drafting("eagle", tree=(2, 64)), "--speculative-eagle-topk 2 --speculative-num-draft-tokens 15"),
    ],
)
def test_each_methods_flags_set_its_length(engine, drafting, flags):
    assert flags in ENGINES[engine].settings_at(4, drafting)


@pytest.mark.parametrize("load", [{"concurrency": 0}, {"rate": 0}, {"max_batch": 0}])
def test_a_load_of_zero_is_not_taken_for_one_request(live, load):
    with pytest.raises(simlab.SimlabError, match="must lie|go with --concurrency"):
        simlab.recommend(live, A6000, "vllm", **load)


def test_of_lengths_with_the_same_rounds_the_shortest_is_recommended(live):
    """With a free drafter and a flat profile, the lengths past the longest right draft differ only by rounding."""
    profile = simlab.Profile(draft_ms=0.0, target_ms=52.6, verify_ms={4: 52.6, 17: 52.6})
    for row in range(len(live)):
        one = live.take([row])
        table = simlab.sweep(one, "static:k=1..16", profile, engine="vllm")
        assert simlab.recommend(one, profile, "vllm").policy == table["policy"][table["rounds"].idxmin()]


@pytest.mark.parametrize(("fields", "size"), [({"verify_context_ms": 0.1}, 1), ({"verify_ms": {2: 12.0}}, 8)])
def test_the_reason_not_to_speculate_adds_up_to_its_speedup(live, fields, size):
    """A plain step takes longer than `target_ms` at a long context, and in a batch."""
    profile = simlab.Profile(draft_ms=60.0, target_ms=10.0, **fields)
    reason = simlab.recommend(live, profile, "vllm", batch_size=size).reason
    speedup, tokens, steps, drafting, verifying = map(float, re.findall(r"\d+\.\d\d", re.sub(r"\(.*?\)", "", reason)))
    assert (tokens / steps, drafting + verifying) == pytest.approx((speedup, steps), abs=0.011)
