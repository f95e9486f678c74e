import json

import numpy as np
import pandas as pd
import pytest
import reference
from conftest import A6000, DATA, rounds_of
from reference import least_ms, play, proposal, random_profile, random_requests, random_trace, shallower

import simlab
from simlab.policies import BUILT_IN
from simlab.traces import encode

ALL = [
    "static:k=0/1/4/20", "confidence:threshold=0.2/0.6,max=3/20", "heuristic:start=1", "hf-adaptive", "entropy:max=20",
    "llamacpp:p_min=0.3,min=0/3", "failfast:threshold=0.2,step=3,max=8,reuse=0/1", "product", "draft-verify:threshold=0.3",
    "cost-aware", "oracle:max=20",
]  # fmt: skip


def test_all_48_runs_of_transformers_replay_identically(live):
    runs = [json.loads(line) for line in (DATA / "live" / "rounds.jsonl").read_text().splitlines()]
    assert len(runs) == 48
    for run in runs:
        result = simlab.replay(live, run["policy"], A6000, drafter=run["drafter"])
        ours = result.rounds[result.rounds["id"] == run["id"]]
        # transformers lets a lookup draft run past the budget
        theirs = [(item["start"], min(len(item["proposal"]), 63 - item["start"])) for item in run["rounds"]]
        assert list(zip(ours["start"], ours["drafted"])) == theirs
        assert result.summary["fidelity"] == "exact"


@pytest.mark.parametrize("seed", range(4))
def test_llamacpp_drops_tokens_and_short_drafts_but_pays_for_them(seed):
    header, requests = random_requests(seed)
    for request in requests:
        for holder in (request, *request["branches"].values()):
            holder["top10_mass"] = [0.8] * len(holder["draft"])

    def drafting(request, start, tail):
        seen = proposal(header, request, start)[:6]
        low = next((index for index, (_, p) in enumerate(seen) if p / 0.8 < 0.33), None)
        draft = [token for token, _ in seen[:low]]
        return draft if len(draft) >= 2 else [], len(seen) if low is None else low + 1

    result = simlab.replay(simlab.Trace.from_requests(header, requests), "llamacpp:max=6,min=2,p_min=0.33", A6000)
    assert rounds_of(result) == play(requests, drafting)


@pytest.mark.parametrize("seed", range(4))
def test_failfast_with_reuse(seed):
    header, requests = random_requests(seed, count=20, vocabulary=3, right=0.5)
    fired = []

    def drafting(request, start, tail):
        seen, size = proposal(header, request, start)[:7], 0
        while size < len(seen) and all(p >= 0.2 for _, p in seen[:size]):
            size += 3
        draft = [token for token, _ in seen[:size]]
        if any(p < 0.2 for _, p in seen[:size]):
            places = [
                at + n for n in range(len(draft), 1, -1) for at in range(len(tail)) if tail[at : at + n] == draft[-n:]
            ]
            if places:
                fired.append(len(tail) - places[0])
                return (draft + tail[places[0] :])[: header["max_new_tokens"] - start - 1], len(draft)
        return draft, len(draft)

    trace = simlab.Trace.from_requests(header, requests)
    assert rounds_of(simlab.replay(trace, "failfast:threshold=0.2,step=3,max=7,reuse=1", A6000)) == play(
        requests, drafting
    )
    assert sum(fired) > 0


@pytest.mark.parametrize("match", ["earliest", "latest"])
@pytest.mark.parametrize(("ngram", "least"), [(1, 1), (3, 1), (5, 2)])
def test_lookup_equals_a_plain_search(match, ngram, least):
    header, requests = random_requests(ngram, count=12, budget=60, vocabulary=3)

    def drafting(request, start, tail):
        draft = reference.lookup(request["prompt"] + request["output"][:start], ngram, least, match == "latest", [0])
        return draft[: min(7, 60 - start - 1)], 0

    drafter = f"lookup:ngram={ngram},min_ngram={least},match={match}"
    result = simlab.replay(simlab.Trace.from_requests(header, requests), "static:k=7", target_ms=10, drafter=drafter)
    assert rounds_of(result) == play(requests, drafting)


@pytest.mark.parametrize(("ngram", "least"), [(1, 1), (5, 2), (5, 5)])
def test_a_padded_lookup_repeats_the_last_token_and_ignores_eos(ngram, least):
    header, requests = random_requests(ngram, count=12, budget=60, vocabulary=3)

    def drafting(request, start, tail):
        history = request["prompt"] + request["output"][:start]
        return (reference.lookup(history, ngram, least, True, []) + history[-1:] * 7)[: min(7, 60 - start - 1)], 0

    drafter = f"lookup:ngram={ngram},min_ngram={least},match=latest,pad=1"
    result = simlab.replay(simlab.Trace.from_requests(header, requests), "static:k=7", target_ms=10, drafter=drafter)
    assert rounds_of(result) == play(requests, drafting)


@pytest.mark.compiled
def test_lookup_takes_the_longest_request():
    trace = simlab.Trace.from_requests({"kind": "tokens"}, [{"id": 1, "prompt": [1, 2], "output": [1, 2] * 131_072}])
    assert simlab.replay(trace, "static:k=3", target_ms=1, drafter="lookup").summary["tokens_per_round"] > 3.99


@pytest.mark.parametrize("seed", range(12))
def test_oracle_equals_brute_force_and_nothing_beats_it(seed):
    (header, requests), profile = random_requests(seed, budget=14), random_profile(seed)
    trace = simlab.Trace.from_requests(header, requests)
    oracle = simlab.replay(trace, "oracle:max=6", profile)
    assert oracle.requests["total_ms"].tolist() == pytest.approx([least_ms(header, r, profile, 6) for r in requests])
    assert oracle.summary["role"] == "bound"
    capped = [
        f"{name}:max=6"
        for name in ("confidence", "hf-adaptive", "llamacpp", "entropy", "product", "cost-aware", "failfast")
    ]
    assert simlab.sweep(trace, ["static:k=1..6", *capped], profile)["speedup"].max() <= oracle.speedup + 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_bounded_ranges_hold_the_deeper_recordings_answer(seed):
    (header, requests), profile = random_requests(seed), random_profile(seed)
    specs = [
        "static:k=9",
        "confidence:threshold=0.1",
        "llamacpp:p_min=0.1,min=0/2",
        "failfast:threshold=0.1,step=4",
        "product:threshold=0.01",
    ]
    deep = simlab.sweep(simlab.Trace.from_requests(header, requests), specs, profile)
    cut = simlab.sweep(shallower(header, requests, 3), specs, profile)
    assert set(deep["fidelity"]) == {"exact"} and set(cut["fidelity"]) == {"bounded"}
    assert cut["rounds"].equals(deep["rounds"])
    assert (cut["speedup_low"] <= deep["speedup"] + 1e-12).all() and (
        deep["speedup"] <= cut["speedup_high"] + 1e-12
    ).all()


@pytest.mark.parametrize("spec", ["heuristic:start=9", "hf-adaptive:threshold=0.01,max=9", "failfast:max=9,reuse=1"])
def test_a_policy_with_memory_is_refused_past_the_depth(spec):
    with pytest.raises(simlab.Unanswerable, match=r"depth of 3.*--depth (9|1\d)"):
        simlab.replay(shallower(*random_requests(0), 3), spec, A6000)


def test_a_missing_branch_is_not_blamed_on_the_depth():
    request = {"id": 1, "prompt": [5], "output": [6, 7, 8, 9], "draft": [1, 7, 8, 9]}
    trace = simlab.Trace.from_requests({"eos": [0], "max_new_tokens": 4, "depth": 8}, [request])
    with pytest.raises(simlab.Unanswerable, match="stops short of the trace's depth"):
        simlab.replay(trace, "heuristic", A6000)


def test_a_missing_signal_is_named():
    header, requests = random_requests(0)
    del requests[2]["entropy"]
    with pytest.raises(simlab.Unanswerable, match="request '2'.*'entropy'"):
        simlab.replay(simlab.Trace.from_requests(header, requests), "entropy", A6000)
    with pytest.raises(simlab.Unanswerable, match="lacks the signal 'confidence'"):
        simlab.replay(random_trace(0), "confidence", A6000, drafter="lookup")


def test_an_output_that_ends_early_rejects_what_lies_beyond():
    request = {"id": 1, "prompt": [5], "output": [6, 7], "draft": [6, 7]}
    result = simlab.replay(
        simlab.Trace.from_requests({"eos": [0], "max_new_tokens": 9}, [request]), "static:k=5", A6000
    )
    assert rounds_of(result) == [[0, 5, 2, 5]]
    assert (result.summary["tokens"], result.summary["fidelity"]) == (2, "bounded")


def test_sampled_drafts_are_not_dropped_on_their_confidence():
    header, requests = random_requests(0)
    with pytest.raises(simlab.Unanswerable, match="--draft-sampling greedy"):
        simlab.replay(simlab.Trace.from_requests(header | {"temperature": 1}, requests), "llamacpp", A6000)


@pytest.mark.compiled
@pytest.mark.parametrize(("seed", "depth"), [(0, 24), (1, 4), (2, 4)])
def test_every_fast_path_equals_the_interpreted_one(seed, depth, monkeypatch):
    monkeypatch.setattr(encode, "GROUP_TOKENS", 60)
    trace, profiles = (
        shallower(*random_requests(seed, count=10), depth),
        [random_profile(seed), random_profile(seed + 50)],
    )
    assert trace.row_group_count > 1
    grids = [*ALL, *BUILT_IN]
    fast, slow = (
        simlab.sweep(trace, grids, profiles, compiled=on, skip_unanswerable=True, with_prefill=True)
        for on in (True, False)
    )
    pd.testing.assert_frame_equal(fast, slow, check_exact=True)
    assert depth < 24 or set(fast["family"]) == BUILT_IN.keys() - {"recorded", "tree", "vllm-adaptive"}
    for row in fast[fast["hardware"] == "custom"].iloc[::7].itertuples():
        single = simlab.replay(trace, row.policy, profiles[0], with_prefill=True)
        assert (single.speedup, single.requests["speedup"].mean()) == pytest.approx((row.speedup, row.mean_speedup))


def test_two_devices_by_hand():
    request = {"id": 1, "prompt": [9], "output": [1] * 10, "draft": [1, 1, 1, 1, 2, 1, 1, 1, 1, 1]}
    trace = simlab.Trace.from_requests({"max_new_tokens": 10}, [request])
    profile = simlab.Profile(draft_ms=4.0, target_ms=10.0, verify_ms={3: 14.0}, round_overhead_ms=1.0)
    result = simlab.replay(trace, "static:k=3", profile, schedule="async")
    assert rounds_of(result) == [[0, 0, 0, 3], [1, 2, 2, 3], [4, 2, 0, 3], [5, 0, 0, 3], [6, 2, 2, 3], [9, 2, 1, 3]]
    expected = {"total_ms": 2 * 13 + 4 * 15, "drafter_busy_ms": 72, "target_busy_ms": 76, "target_idle_ms": 10}
    assert {key: result.summary[key] for key in expected} == expected
    assert result.summary["sequential_speedup"] == simlab.replay(trace, "static:k=3", profile).speedup


def test_a_block_drafters_prefill_depends_on_the_round_before():
    def request(prompt):
        proposals = [{"draft": [1, 1, 2], "confidence": [1, 1, 1], "passes": [1, 1, 2]}] * 9
        return {"id": prompt, "prompt": [7] * prompt, "output": [1] * 9, "proposals": proposals}

    trace = simlab.Trace.from_requests({"kind": "block", "depth": 3, "block_size": 8}, [request(2), request(9)])
    # Contexts 2, 5, 8 need no prefill. Of 9, 12, 15, the first does, and the others reuse it.
    assert simlab.replay(trace, "static:k=3", A6000).rounds["passes"].tolist() == [2, 2, 2, 3, 2, 2]
    assert simlab.replay(trace, "static:k=3", A6000, cache_reuse=False).rounds["passes"].tolist() == [2, 2, 2, 3, 3, 3]
    with pytest.raises(simlab.Unanswerable, match="--depth 5"):
        simlab.replay(trace, "static:k=5", A6000)


def test_the_comparison_of_drafters(run):
    grids = ["--policy", "static:k=1..8", "--policy", "failfast:threshold=0.3/0.6,step=2", "--hardware", A6000]
    result = run("sweep", "gpt2-distilgpt2", "gpt2-roberta", *grids, "--out", "rows.csv")
    rows = pd.read_csv("rows.csv")
    ar = rows[(rows["drafter"] == "autoregressive") & (rows["role"] == "static")]["speedup"].max()
    assert np.allclose(rows["win_over_ar"], rows["speedup"] / ar) and "differ" not in result.stderr
    assert "best AR" in result.stdout and "not ranked" in result.stdout and not rows["is_best"].any()
    header, requests = random_requests(0)
    requests[0]["output"][0] = requests[0]["draft"][0] = requests[0]["output"][0] % 5 + 1
    requests[0]["branches"].pop("0", None)
    with pytest.warns(simlab.SimlabWarning, match="outputs differ"):
        simlab.sweep([random_trace(0), simlab.Trace.from_requests(header, requests)], "static:k=1", A6000)


@pytest.mark.parametrize(
    ("timed", "words"),
    [("Big-Q4_K_M.gguf", "same models"), ("big.bf16.gguf", "same models"), ("Big-2-Q8_0.gguf", "neither pair")],
)
def test_a_profile_of_a_quantised_copy_is_told_from_another_models(timed, words):
    header, requests = random_requests(0)
    trace = simlab.Trace.from_requests(header | {"target": "org/Big", "drafter": "org/Small"}, requests)
    profile = simlab.Profile(draft_ms=1.0, target_ms=9.0, target=timed, drafter="Small.gguf")
    assert words in simlab.replay(trace, "static", profile).notes[0]
