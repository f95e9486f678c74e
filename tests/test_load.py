"""Continuous batching: against replay, queueing theory, and a plain restatement."""

import numpy as np
import pytest
import serving_reference as plain
from conftest import LIVE
from load_cases import A100, PREFILL, SERVER, times_of
from reference import random_profile, random_requests, random_trace, shallower

import simlab
from simlab.policies import Tree
from simlab.simulation.serving import simulator
from simlab.traces import encode

ONE_OF_EACH = [
    (LIVE, "static:k=4", {}),
    (LIVE, "static:k=0", {}),
    (LIVE, "llamacpp:p_min=0.4,max=8", {"compiled": False}),
    (LIVE, "cost-aware:max=8", {}),
    (LIVE, "cost-aware:max=8", {"compiled": False}),
    (LIVE, "calibrated:max=8", {}),
    (LIVE, "vllm-schedule", {}),
    (LIVE, "static:k=3", {"drafter": "lookup:ngram=2"}),
    (LIVE, "static:k=3", {"drafter": "lookup:ngram=2+recorded"}),
    (LIVE, "static:k=4", {"drafter": "suffix:corpus=0"}),
    ("gpt2-roberta", "failfast:step=4,max=8,reuse=1", {}),
    ("smollm2-135m-eagle3", "static:k=3", {}),
    ("smollm2-135m-eagle3", "tree", {}),
]


@pytest.mark.parametrize(("trace", "policy", "options"), ONE_OF_EACH, ids=lambda value: str(value)[-24:])
def test_at_concurrency_1_it_equals_replay_with_prefill(trace, policy, options):
    trace, profile = simlab.load_trace(trace), random_profile(1).model_copy(update=PREFILL)
    policy = Tree(**trace.header.trees[0]._asdict()) if policy == "tree" else policy
    replayed = simlab.replay(trace, policy, profile, with_prefill=True, **options)
    loaded = simlab.load(trace, policy, profile, concurrency=1, requests=len(trace), seeds=2, **options)
    assert loaded.speedup == pytest.approx(replayed.speedup, rel=1e-9)
    assert loaded.summary["fidelity"] == replayed.summary["fidelity"]
    latencies = loaded.requests.set_index("id")["latency_ms"].to_dict()
    assert latencies == pytest.approx(replayed.requests.set_index("id")["total_ms"].to_dict())


@pytest.mark.parametrize("busy", [0.3, 0.7])
def test_one_slot_is_an_m_d_1_queue(busy):
    trace = simlab.Trace.from_requests({"kind": "lengths"}, [{"id": "1", "accepted": [7, 6, 5, 4, 3, 2, 1, 0]}])
    service_ms = simlab.replay(trace, "static:k=3", SERVER, with_prefill=True).summary["total_ms"]
    found = simlab.load(
        trace, "static:k=3", SERVER, rate=1000 * busy / service_ms, max_batch=1, requests=50_000
    ).summary
    expected = service_ms * (1 + busy / (2 * (1 - busy)))
    assert found["mean_latency_ms"] == pytest.approx(expected, rel=0.015)
    short = {"rate": found["rate"], "max_batch": 1, "requests": 4000}
    each = [simlab.load(trace, "static:k=3", SERVER, seed=seed, **short).summary for seed in range(20)]
    assert sum(own["mean_latency_ms_low"] < expected < own["mean_latency_ms_high"] for own in each) >= 16
    assert (found["utilisation"], found["capacity_req_s"]) == pytest.approx((busy, 1000 / service_ms), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_littles_law(seed):
    random, trace = np.random.default_rng(seed), random_trace(seed)
    load = {"concurrency": int(random.integers(1, 20))} if seed % 2 else {"rate": random.uniform(0.5, 6)}
    load |= {"max_batch": int(random.integers(2, 9)), "prefill_chunk": int(random.integers(1, 12))}
    found = simlab.load(trace, ["static:k=3", "vllm-schedule"][seed // 4], SERVER, seeds=1, **load).summary
    rate = found["throughput_req_s"] / 1000
    assert found["mean_running"] == pytest.approx(rate * (found["mean_latency_ms"] - found["mean_queued_ms"]))
    assert found["mean_batch_size"] <= found["max_batch"] + 1e-9
    if seed % 2:
        assert rate * found["mean_latency_ms"] == pytest.approx(load["concurrency"], rel=0.02)


RULES = {
    "static:k=3": lambda: plain.Fixed(3),
    "vllm-schedule:sizes=1;3;4,lengths=6;2;0": lambda: plain.BySize([[1, 1, 6], [2, 3, 2], [4, 4, 0]]),
    "vllm-adaptive:k=4,calibrate=0": lambda: plain.Budgeted(4),
    "sglang-adaptive": plain.Tiered,
}


def restated(result, header, requests, rule, known, **options):
    by_id = {request["id"]: request for request in requests}
    sent, arrivals = [by_id[name] for name in result.requests["id"]], result.requests["arrival_ms"].tolist()[:known]
    return np.array(plain.serve(header, sent, arrivals, SERVER, result.summary["max_batch"], rule, **options))


@pytest.mark.compiled
@pytest.mark.parametrize("policy", RULES)
@pytest.mark.parametrize("seed", range(4))
def test_every_request_takes_as_long_as_in_a_plain_restatement(policy, seed):
    header, requests = random_requests(seed)
    load = {"concurrency": 6} if seed % 2 else {"rate": 12.0}
    chunk, ragged = [None, 3, 5, None][seed], seed > 1 or "vllm-adaptive" in policy
    options = {"verification": "ragged" if seed > 1 else "padded", "compiled": seed != 2, "prefill_chunk": chunk}
    trace = simlab.Trace.from_requests(header, requests)
    result = simlab.load(trace, policy, SERVER, max_batch=5, requests=24, seeds=1, seed=seed, **load, **options)
    known = load.get("concurrency", 24)
    expected = restated(result, header, requests, RULES[policy](), known, chunk=chunk or 10**9, ragged=ragged)
    assert times_of(result) == pytest.approx(expected)


@pytest.mark.compiled
@pytest.mark.parametrize("right", [0.2, 0.9])
def test_sglangs_tiers(right):
    (header, requests), rule = random_requests(0, budget=60, right=right), plain.Tiered()
    arrivals = [0.0] * 66 + [60.0] * 34 + [120.0] * 12 + [180.0, 190.0]
    trace = simlab.Trace.from_requests(header, requests)
    result = simlab.load(trace, "sglang-adaptive", SERVER, arrivals=arrivals, seeds=1)
    assert times_of(result) == pytest.approx(restated(result, header, requests, rule, len(arrivals)))
    assert {tier for tier, _ in rule.seen} == {1, 8, 32, 64} and len(rule.seen) > 4


@pytest.mark.compiled
def test_adaptive_verification_learns_what_a_confidence_is_worth():
    header, requests = random_requests(0, count=40, budget=100, depth=8, right=0.95)  # its confidences are noise
    trace, load = simlab.Trace.from_requests(header, requests), {"concurrency": 4, "requests": 400, "seeds": 1}
    learnt, taken = (simlab.load(trace, f"vllm-adaptive:calibrate={how}", SERVER, **load).summary for how in (1, 0))
    assert learnt["mean_drafted"] > 4 > 2 > taken["mean_drafted"] and learnt["speedup"] > taken["speedup"]


@pytest.fixture
def by_task(monkeypatch):
    """The same easy and hard requests, grouped and interleaved, in one row group and in many."""
    (header, easy), (_, hard) = random_requests(0, 20, right=0.95), random_requests(1, 20, right=0.2)
    hard = [request | {"id": f"h{request['id']}"} for request in hard]
    orders = [easy + hard, [request for pair in zip(hard, easy) for request in pair]]
    whole = [simlab.Trace.from_requests(header, order) for order in orders]
    monkeypatch.setattr(encode, "GROUP_TOKENS", 100)
    parts = [trace.take(range(40)) for trace in whole]
    assert parts[0].row_group_count > 4
    return whole + parts


@pytest.mark.parametrize("verification", ["padded", "ragged"])
def test_a_batch_size_depends_on_neither_order_nor_row_groups(by_task, verification):
    options, policies = {"batch_size": 8, "verification": verification}, ["heuristic", "cost-aware"]
    profiles = [SERVER, random_profile(0)]
    first, *others = (
        simlab.sweep(trace, policies, profiles, **options)[["speedup", "mean_speedup"]] for trace in by_task
    )
    assert all(other.to_numpy() == pytest.approx(first.to_numpy(), rel=1e-12) for other in others)
    assert simlab.replay(by_task[2], "heuristic", SERVER, **options).speedup == pytest.approx(first["speedup"][0])
    stack = simlab.replay(by_task[2], "heuristic", SERVER, drafter="lookup+recorded", **options)
    assert stack.shares["total_ms"].sum() == pytest.approx(stack.summary["total_ms"])


@pytest.mark.compiled
@pytest.mark.parametrize("policy", ["heuristic", "vllm-schedule:sizes=4;8,lengths=6;2"])
@pytest.mark.parametrize("verification", ["padded", "ragged"])
def test_a_batch_size_is_what_a_full_server_with_no_prefill_settles_to(by_task, policy, verification):
    profile = SERVER.model_copy(update=dict.fromkeys(PREFILL, 0.0) | {"backlog_ms": 0.8})
    closed = simlab.replay(by_task[0], policy, profile, batch_size=8, verification=verification)
    stepped = simlab.load(by_task[0], policy, profile, concurrency=8, requests=8000, verification=verification)
    assert closed.speedup == pytest.approx(stepped.speedup, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"policy": "bandit"}, {"policy": "static", "drafter": "suffix"}])
def test_load_depends_on_the_seed_and_not_on_the_files_order(by_task, options):
    load = {"hardware": SERVER, "concurrency": 4, "requests": 100, "seeds": 2, **options}
    found = [simlab.load(trace, **load).summary["mean_latency_ms"] for trace in by_task]
    assert len(set(found)) == 1 and simlab.load(by_task[0], seed=1, **load).summary["mean_latency_ms"] != found[0]


def test_a_long_trace_is_sampled(by_task, monkeypatch):
    monkeypatch.setattr(simulator, "MOST_TOKENS", 200)
    first, other = (simlab.load(trace, "static", SERVER, concurrency=2) for trace in by_task[2:])
    assert first.speedup == other.speedup and first.requests["id"].nunique() < 20
    assert any("drawn from a random" in note for note in first.notes)


def test_chunks_spare_the_running_requests_a_long_stall():
    requests = [{"id": "1", "prompt": [1] * 1000, "output": [1] * 20, "draft": [1] * 20}]
    trace = simlab.Trace.from_requests({"kind": "autoregressive"}, requests)
    profile = simlab.Profile(target_ms=10.0, prefill_token_ms=1.0, verify_ms={4: 10.0})
    whole, chunked = (
        times_of(simlab.load(trace, "static:k=0", profile, arrivals=[0, 1.095], prefill_chunk=chunk, seeds=1))
        for chunk in (None, 50)
    )
    assert whole.tolist() == [[1010, 2200], [1015, 1205]]
    assert chunked.tolist() == [[1010, 1700], [1115, 1305]]


def test_a_bounded_range_holds_the_truth():
    header, requests = random_requests(3, right=0.4)
    load, policy = {"concurrency": 4, "seeds": 1, "requests": 60}, "confidence:threshold=0.1,max=12"
    true = simlab.load(simlab.Trace.from_requests(header, requests), policy, SERVER, **load)
    found = simlab.load(shallower(header, requests, 3), policy, SERVER, **load).summary
    assert found["fidelity"] == "bounded" and found["speedup_low"] < true.speedup < found["speedup_high"]


@pytest.mark.compiled
def test_a_log_gives_its_own_rounds_exactly_and_others_as_an_estimate():
    logs = simlab.replay(LIVE, "static:k=4", SERVER).rounds.groupby("id")[["drafted", "accepted"]]
    trace = simlab.Trace.from_requests({"kind": "rounds"}, [{"id": n, "rounds": g.to_dict("records")} for n, g in logs])
    own = simlab.load(trace, "recorded", SERVER, concurrency=1)
    assert own.speedup == pytest.approx(simlab.replay(trace, "recorded", SERVER, with_prefill=True).speedup)
    assert own.summary["fidelity"] == "exact"
    guess = simlab.load(trace, "vllm-schedule:sizes=1,lengths=2", SERVER, concurrency=1).summary
    replayed = simlab.replay(trace, "static:k=2", SERVER, with_prefill=True).speedup
    assert guess["fidelity"] == "estimated" and guess["speedup_low"] < replayed < guess["speedup_high"]


def test_overload_is_reported(live):
    capacity = simlab.load(live, "static:k=3", A100, rate=1, max_batch=8).summary["capacity_req_s"]
    under, over = (simlab.load(live, "static:k=3", A100, rate=share * capacity, max_batch=8) for share in (0.8, 1.3))
    assert (under.summary["overloaded"], over.summary["overloaded"]) == (False, True)
    assert over.summary["throughput_req_s"] == pytest.approx(capacity, rel=0.02)
    assert under.summary["baseline_overloaded"]
    assert [any(n.startswith("Overloaded: 'static:k=3'") for n in one.notes) for one in (under, over)] == [False, True]


@pytest.mark.parametrize(("size", "said"), [(8, False), (20, False), (100, True)])
def test_batch_sizes_that_were_never_measured_are_named(live, size, said):
    result = simlab.load(live, "static:k=2", A100, concurrency=size)
    assert any("a batch of more than 64" in note for note in result.notes) == said
    assert (result.summary["speedup_high"] > 1.1 * result.summary["speedup_low"]) == said
    assert (result.summary["unmeasured_share"] > 0.9) == (size != 8)


def test_a_capacity_beyond_the_timed_batches_is_named(live):
    results = (simlab.load(live, "static:k=2", A100, rate=1, max_batch=most, requests=20) for most in (64, 65))
    assert [any("a batch of more than 64" in note for note in result.notes) for result in results] == [False, True]


def test_a_batch_size_says_that_it_leaves_out_the_stalls(live):
    cases = ({}, {"batch_size": 8}, {"batch_size": 8, "with_prefill": True})
    codes = ({note.code for note in simlab.replay(live, "static:k=2", A100, **case).notes} for case in cases)
    assert ["stalls-left-out" in found for found in codes] == [False, True, False]


def test_lengths_that_were_never_measured_in_a_batch_are_named(live):
    notes = (" ".join(simlab.load(live, f"static:k={k}", A100, concurrency=8).notes) for k in (5, 6))
    assert ["more than 6 tokens" in text for text in notes] == [False, True]


@pytest.mark.compiled
def test_a_schedule_is_not_passed_off_as_free_nor_its_k_0_as_plain(live):  # vllm#49548
    result = simlab.load(live, "vllm-schedule:sizes=4;512,lengths=2;0", A100, concurrency=8)
    assert result.speedup < 1 and any("do not hold for the schedule" in note for note in result.notes)
    assert any("do not hold for the schedule" in note for note in simlab.replay(live, "vllm-schedule", A100).notes)
