"""A price is a figure and a range, and no advice rests on a pass that nobody timed."""

import json
import shlex

import cuts
import numpy as np
import pytest
from conftest import A6000, DATA, LIVE

import simlab
from simlab import Profile
from simlab.drafters.methods import FREE, Cost
from simlab.hardware.catalogue import Device
from simlab.hardware.passes import Charges, passes_of
from simlab.hardware.roofline import pass_ms
from simlab.hardware.shapes import read_shape
from simlab.hardware.target_passes import FIGURE, HIGH, LOW, Conditions

GGUF, NATIVE, A100 = "smollm2-1.7b-135m-gguf", "cpu-llamacpp-native-smollm2-1.7b", "a100-vllm-llama3.1-8b-eagle3"
H100, M4, TWO_FIGURES = "h100-vllm-qwen3-32b-1.7b", "m4-mlx-qwen2.5-7b", {"draft_ms": 13.1, "target_ms": 101.7}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN3 = {"model_type": "qwen3", "head_dim": 128, "vocab_size": 151936}
QWEN3_32B, QWEN3_SMALL = (
    dict(zip(_SIZES, sizes), **_QWEN3) for sizes in ((5120, 25600, 64, 64, 8), (2048, 6144, 28, 16, 8))
)
QWEN3_MOE = dict(zip(_SIZES, (2048, 6144, 48, 32, 4)), **_QWEN3) | {
    "model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
}  # fmt: skip


def cut(name, **changes):
    return simlab.load_profile(name).model_copy(update=changes)


def to_four(name, **changes):
    return cut(name, verify_ms={n: ms for n, ms in simlab.load_profile(name).verify_ms.items() if n <= 4}, **changes)


def holds(result, truth):
    return result.summary["speedup_low"] <= truth <= result.summary["speedup_high"]


def round_ms(profile, k, drafter=FREE, method="ngram", **conditions):
    """The figure, the least and the most of one round with a draft of k tokens."""
    passes = passes_of(profile, Charges(drafter, method=method), Conditions(**conditions))
    verify_ms = passes.plain_ms[FIGURE] + passes.added_ms[:, k] + profile.round_overhead_ms
    return verify_ms + passes.drafting_ms[:, k] + k * passes.draft_ms


def test_two_figures_alone_give_an_upper_bound(run):
    truth = simlab.replay(GGUF, "static:k=7", NATIVE).speedup
    assert holds(simlab.replay(GGUF, "static:k=7", **TWO_FIGURES), truth) and truth == pytest.approx(1.23, abs=0.01)
    assert (
        "at most 2.77x"
        in run("replay", GGUF, "--policy", "static:k=7", "--draft-ms", 13.1, "--target-ms", 101.7).stdout
    )


def test_two_figures_alone_leave_the_verdict_open(run):
    answer = run.json("recommend", GGUF, "--draft-ms", 13.1, "--target-ms", 101.7, "--engine", "llamacpp")
    assert (answer["verdict"], answer["speculate"], "--spec" in answer["settings"][:12]) == ("open", False, False)
    assert shlex.split(answer["next_step"])[:4] == ["simlab", "profile", "--target", "SmolLM2-1.7B-Instruct-Q8_0.gguf"]


@pytest.mark.parametrize("hidden", [{}, cuts.NO_PHYSICS], ids=["with shapes", "without"])
@pytest.mark.parametrize(("name", "engine", "best"), [(NATIVE, "llamacpp", 1.46), (M4, "mlx", 2.28)])
def test_a_longer_draft_does_not_win_on_an_untimed_part_of_the_curve(name, engine, best, hidden):
    advice = simlab.recommend(GGUF, to_four(name, **hidden), engine)
    truth = simlab.replay(GGUF, advice.policy, name, engine=engine).speedup
    assert advice.verdict == "pays" and truth == pytest.approx(best, abs=0.02)


def test_a_sweep_says_that_its_winner_rests_on_an_untimed_part(run):
    to_four(NATIVE).save("cut.toml")
    printed = run("sweep", GGUF, "--policy", "static:k=3/12", "--hardware", "cut.toml").stdout
    assert "Best static: static:k=12" in printed and "The surest is static:k=3 at 1.46x" in printed


def test_a_wide_gap_is_not_taken_for_a_timed_line(write):
    rows = (("pp2", 12.33), ("pp4", 16.82), ("pp512", 101.78), ("tg128", 6.39))
    text = "| model | test | t/s |\n|---|---|---|\n" + "".join(
        f"| Qwen3-32B | {test} | {speed} |\n" for test, speed in rows
    )
    gap = simlab.profile_from_bench(write("bench.md", text), draft_ms=8)
    whole = simlab.load_profile("strixhalo-llamacpp-qwen3-32b", draft_ms=8)
    for k in (7, 11, 15):
        result = simlab.replay(GGUF, f"static:k={k}", gap)
        assert holds(result, simlab.replay(GGUF, f"static:k={k}", whole).speedup)
        assert "more than 4 tokens" in result.notes[-1]


def test_an_untimed_batch_has_a_range_or_is_refused():
    truth = simlab.replay(GGUF, "static:k=7", A100, batch_size=64).speedup
    assert holds(simlab.replay(GGUF, "static:k=7", cut(A100, batch={}), batch_size=64), truth)
    advice = simlab.recommend(GGUF, cut(A100, batch={}), "vllm", batch_size=64)
    assert advice.verdict == "open" and "--batch-sizes 64" in advice.next_step
    assert advice.next_step.startswith("simlab profile --target http://127.0.0.1:8000 --drafter http")
    with pytest.raises(simlab.SimlabError, match="--batch-sizes 64"):
        simlab.recommend(GGUF, cut(A100, batch={}, verify_ms={}, **cuts.NO_PHYSICS), "vllm", batch_size=64)


def test_llamacpp_is_charged_its_catch_up_where_that_was_not_timed():
    slow = "cpu-llamacpp-smollm2-1.7b"
    assert not simlab.recommend(GGUF, cut(slow, catchup_ms={}), "llamacpp").speculate
    result, truth = (simlab.replay(GGUF, "static:k=2", profile) for profile in (cut(slow, catchup_ms={}), slow))
    assert holds(result, truth.speedup) and result.speedup == pytest.approx(truth.speedup, rel=0.03)


@pytest.mark.compiled
def test_a_first_token_target_on_an_untimed_prefill_has_a_range_or_is_refused():
    def rates(profile):
        within = {"p99_ttft_ms": 100}
        return simlab.highest_rate(GGUF, "static:k=3", profile, within=within, max_batch=64, seeds=2).iloc[1]

    no_prefill = {"prefill_token_ms": 0.0, "draft_prefill_token_ms": 0.0}
    row, truth = rates(cut(A100, **no_prefill)), rates(A100)["highest_rate"]
    assert row["highest_rate_low"] < truth < row["highest_rate_high"] and row["highest_rate"] < truth
    with pytest.raises(simlab.SimlabError, match="has not timed the pass over a prompt"):
        rates(cut(A100, **no_prefill, **cuts.NO_PHYSICS))


@pytest.mark.compiled
def test_a_server_is_no_faster_than_its_devices_peak():
    row = simlab.load(LIVE, "static:k=5", A6000, concurrency=512, requests=2048, seeds=1).summary
    peak_tok_s = 2 * 154.8e12 / (2 * 31.2e9)
    assert row["baseline_throughput_tok_s"] < peak_tok_s and row["speedup"] < 1
    with pytest.raises(simlab.SimlabError, match="has timed no batch"):
        simlab.load(LIVE, "static:k=5", concurrency=512, **TWO_FIGURES)


@pytest.mark.parametrize(("target", "most"), [(QWEN3_32B, 0.65), (QWEN3_MOE, 0.55)], ids=["dense", "experts"])
def test_a_roofline_prices_the_context_that_it_was_made_for(target, most):
    short, long = (
        simlab.roofline_profile(target, QWEN3_SMALL, "h100-sxm", context=context) for context in (512, 32768)
    )
    near, far = (simlab.replay(LIVE, "static:k=4", profile, batch_size=16).speedup for profile in (short, long))
    assert far < most * near
    assert simlab.replay(LIVE, "static:k=4", short, batch_size=16, context=32768).speedup == pytest.approx(
        far, rel=0.04
    )


def test_long_prompts_widen_the_range_of_a_profile_that_has_no_cost_of_context():
    profile = Profile(draft_ms=3, target_ms=30, verify_ms={2: 31, 8: 36})
    header, requests = simlab.load_trace(LIVE).header.fields(), list(simlab.load_trace(LIVE).requests())[:2]
    long = simlab.Trace.from_requests(header, [one | {"prompt": [7] * 32000} for one in requests])
    near, far = (
        simlab.replay(trace, "static:k=4", profile) for trace in (simlab.Trace.from_requests(header, requests), long)
    )
    assert near.summary["speedup_low"] == near.speedup == near.summary["speedup_high"] and not near.notes
    assert far.summary["speedup_low"] < 0.7 * near.speedup and "a context of 32,0" in far.notes[0]


def test_verifying_is_charged_to_n_grams_and_another_drafters_cost_is_not():
    assert round_ms(simlab.load_profile(H100), 16, batch_size=64)[LOW] >= 1088 * 2 * 32e9 / 990e12 * 1000
    assert simlab.replay(LIVE, "static:k=16", H100, drafter="lookup", engine="vllm", batch_size=64).speedup < 0.7
    specdecode = simlab.load_profile("h100-specdecode-eagle3")
    assert round_ms(specdecode, 3)[FIGURE] == pytest.approx(7.114 + 3 * 0.021 + 0.035, rel=1e-3)
    assert round_ms(specdecode, 3, Cost(), "eagle3")[FIGURE] == pytest.approx(7.114 + 3 * 0.022 + 2.136, rel=1e-3)


@pytest.mark.parametrize("size", [1, 8, 32, 64])
def test_a_whole_round_of_a_mended_profile_takes_what_was_published(size):
    plain_ms, first_ms, token_ms = {1: (34.17, 34.17, 3.10031), 8: (34.55, 35.1143, 3.5627)}.get(size) or {
        32: (36.44, 37.13, 4.79422), 64: (37.62, 37.62, 7.62534),
    }[size]  # fmt: skip
    for k in range(1, 7):
        timed = round_ms(simlab.load_profile(H100), k, Cost(), "draft_model", batch_size=size)
        assert timed == pytest.approx([first_ms + 1.52922 + k * token_ms] * 3) and timed[FIGURE] > plain_ms


def bench(write, size, k, step_ms, tokens_per_round=2.0):
    counts = {"num_drafts": 100, "draft_tokens": 100 * k, "accepted_tokens": round(100 * (tokens_per_round - 1))}
    row = {"max_concurrency": size, "mean_tpot_ms": step_ms / (tokens_per_round if k else 1)}
    return write(f"{size}-{k}.json", [row | {f"spec_decode_{name}": count for name, count in counts.items() if k}])


def test_whole_rounds_of_an_unnamed_drafter_are_not_free_for_n_grams(write):
    profile = simlab.profile_from_bench(bench(write, 1, 0, 222), bench(write, 1, 3, 599))
    assert [round_ms(profile, 3, cost)[FIGURE] for cost in (FREE, Cost())] == pytest.approx([599, 599])
    assert not simlab.recommend(DATA / "engines" / "pair.parquet", profile, "vllm", drafter="lookup").speculate


def test_a_saved_profile_of_one_length_covers_only_that(write, tmp_path):
    runs = (
        [bench(write, size, k, ms) for size, ms in times]
        for k, times in enumerate(([(1, 20), (8, 24)], [(1, 23), (8, 30)]))
    )
    simlab.profile_from_bench(*runs).save(tmp_path / "p.toml")
    for size in (1, 8):
        result = simlab.replay(LIVE, "static:k=6", tmp_path / "p.toml", batch_size=size)
        assert any("more than 2 tokens" in note for note in result.notes)
        assert result.summary["speedup_high"] > 1.3 * result.summary["speedup_low"]


def test_one_profile_holds_each_drafter_at_its_own_cost(tmp_path):
    from simlab.engines.profiling.from_runs import profile_from_runs

    def timed(method, size, k, step_ms):
        counts = (100, 100 * k, 100) if k else (0, 0, 0)
        return simlab.Run("vllm", f"{method} {k}", *counts, (), step_ms / (2 if k else 1), size, method=method)

    plain_ms, verify_ms, draft_ms = {1: 20, 8: 24}, {1: 0.5, 8: 2}, {"ngram": 0, "eagle3": 1, "draft_model": 4}
    drafts = [
        timed(method, size, k, plain_ms[size] + k * (verify_ms[size] + ms))
        for method, ms in draft_ms.items() for size in plain_ms for k in (2, 4)
    ]  # fmt: skip
    profile_from_runs([timed(None, size, 0, ms) for size, ms in plain_ms.items()], drafts).save(tmp_path / "p.toml")
    for method, ms in draft_ms.items():
        for size in plain_ms:
            priced = round_ms(
                simlab.load_profile(tmp_path / "p.toml"), 3, Cost() if ms else FREE, method, batch_size=size
            )
            assert priced == pytest.approx([plain_ms[size] + 3 * (verify_ms[size] + ms)] * 3, rel=1e-5)


def test_another_methods_time_is_no_evidence_on_the_same_target():
    profile = Profile(method="eagle3", draft_ms=0.5, target_ms=30, verify_ms={2: 30, 8: 31})
    as_a_model = profile.model_copy(update={"method": "draft_model", "draft_ms": 9.0})
    assert holds(simlab.replay(LIVE, "static:k=4", profile), simlab.replay(LIVE, "static:k=4", as_a_model).speedup)


def test_a_drafter_of_ones_own_states_its_cost_or_widens_the_range():
    class Unstated:
        def propose(self, history):
            return [history[-1]] * 4

    class Stated(Unstated):
        draft_ms = 3.0

    profile = Profile(draft_ms=3, target_ms=10, verify_ms={2: 10, 8: 10})
    free, paid = (simlab.replay(LIVE, "static:k=4", profile, drafter=one) for one in (Unstated(), Stated()))
    assert paid.summary["total_ms"] == pytest.approx(10 * paid.summary["rounds"] + 3 * paid.summary["drafted"])
    assert holds(free, paid.speedup) and paid.summary["speedup_low"] == paid.speedup < free.speedup


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiled)])
def test_llamacpp_reads_a_rejected_draft_again_on_a_recurrent_target(live, compiled):
    """The reference follows llama-server: it restores a checkpoint, and verifies the right tokens as a new draft."""
    profile = Profile(draft_ms=0.0, target_ms=10, verify_ms={width: 8 + 2 * width for width in range(2, 9)})
    trace = simlab.Trace.from_requests(live.header.fields() | {"target_recurrent": True}, live.requests())
    expected_ms = 0
    for request in live.requests():
        right, start, size = np.equal(request["draft"], request["output"]), 1, len(request["output"])
        expected_ms += 10
        while start < size:
            drafted = min(4, live.header.max_new_tokens - start - 1)
            accepted = int(np.argmin([*right[start : start + drafted], False]))
            expected_ms, start = expected_ms + 10 + 2 * drafted, start + accepted + 1
            if accepted < drafted and start + 1 < size:
                expected_ms, start = expected_ms + 10 + 2 * (accepted + 1), start + 1
    recurrent, usual = (simlab.replay(one, "static:k=4", profile, engine="llamacpp") for one in (trace, live))
    assert recurrent.summary["total_ms"] == pytest.approx(expected_ms) and recurrent.speedup < 0.9 * usual.speedup
    served = simlab.load(trace, "static:k=4", profile, engine="llamacpp", concurrency=1, requests=len(live), seeds=1)
    assert served.speedup == pytest.approx(recurrent.speedup)


def test_the_physical_model_has_the_published_terms():
    dense, experts, endless = read_shape(QWEN3_32B), read_shape(QWEN3_MOE), Device(1000, np.inf)
    assert dense.attention_flops(32768) == pytest.approx(69e9, rel=0.01)
    rise_ms = pass_ms(experts, endless, np.array([2, 4, 11]), 0) - pass_ms(experts, endless, 1, 0)
    touched = 8 + rise_ms * 0.8e6 * 1000 / (2 * experts.expert_weights / 128)
    assert touched == pytest.approx([12.1, 20.4, 30.2], rel=0.13)
    local_ms = pass_ms(dense, endless, np.array([2, 8, 16]), 0, local=True) - pass_ms(dense, endless, 1, 0)
    assert local_ms / (2 * dense.dense_weights / 0.8e9) == pytest.approx([0.083, 7 * 0.083, 7 * 0.083])


@pytest.mark.parametrize("seed", range(40))
def test_every_range_holds_its_figure_and_no_time_is_negative(seed):
    random = np.random.default_rng(seed)
    profiles = [*simlab.bundled_profiles(), simlab.roofline_profile(QWEN3_MOE, QWEN3_SMALL, "rtx-4090", context=16384)]
    whole = cuts.with_drafter(profiles[seed % len(profiles)])
    changes = [{}, *(changes for _, changes, _ in cuts.cuts_of(whole))]
    profile = whole.model_copy(
        update=changes[random.integers(len(changes))] | (cuts.NO_PHYSICS if seed % 3 == 0 else {})
    )
    options = {
        "batch_size": int(random.choice([1, 3, 8, 100])) if profile.prices_batches else 1,
        "context": int(random.choice([10, 300, 5000, 100_000])),
        "engine": random.choice([None, "vllm", "llamacpp"]),
        "drafter": random.choice([None, "lookup"]),
        "with_prefill": bool(random.integers(2)),
    }
    if options["drafter"] and options["engine"] == "llamacpp":
        options["drafter"] = "ngram-simple"
    table = simlab.sweep(simlab.load_trace(LIVE).take([0]), "static:k=0/1/6/19", profile, **options)
    assert (table["speedup_low"] > 0).all() and table["speedup"].between(
        table["speedup_low"], table["speedup_high"]
    ).all()
    assert (table["speedup_high"] <= table["tokens_per_round"] * 1.05).all() and (table["drafter_ms"] >= 0).all()
    assert table.loc[0, ["speedup_low", "speedup", "speedup_high"]].tolist() == pytest.approx([1, 1, 1])
    passes = passes_of(profile, Charges(Cost()), Conditions(options["batch_size"], options["context"]))
    assert (passes.added_ms[LOW] <= passes.added_ms[HIGH]).all()


def test_a_profile_keeps_its_shapes_through_a_file_and_a_manifest(tmp_path):
    profile = simlab.load_profile(DATA / "profile-format-2.toml")
    profile.save(tmp_path / "profile-format-2.toml")
    assert simlab.load_profile(tmp_path / "profile-format-2.toml") == profile
    assert Profile(**json.loads(json.dumps(profile.model_dump(mode="json", exclude_defaults=True)))) == profile


@pytest.mark.compiled
@pytest.mark.parametrize("name", [NATIVE, "cpu-llamacpp-smollm2-1.7b", M4, A100])
def test_the_answers_on_cuts_of_a_profile_hold_on_the_whole(name):
    rows = cuts.results(simlab.load_profile(name))
    timed = rows[rows["times_three"].eq(True)]
    assert rows["held"].mean() >= 0.9 and not (rows.get("chosen", np.ones(1)) < 0.97).any()
    assert len(timed) == 0 or (timed["verdict"].ne("open").all() and timed["of_best"].min() >= 0.85)
