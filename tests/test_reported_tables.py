"""Tables and benchmarks like those that people have published, each with the answer that its own arithmetic gives."""

import json
import shlex
from functools import reduce

import pytest
from conftest import DATA

import simlab
from simlab import SimlabError

TABLES = DATA / "tables"
CASES = json.loads((TABLES / "cases.json").read_text())


def ran(advice):
    return {row.k: row.speedup for row in advice.predictions.itertuples() if row.measured and row.speedup > 0}


def by_case(advice):
    return {(case.group, case.concurrency): pytest.approx(ran(case), rel=1e-3) for case in advice.cases}


def bench(write, name, tpot_ms, k=0, prompt=500, ttft_ms=100, seconds=None, **fields):
    """A result of `vllm bench serve` for 100 requests of 200 tokens. A round at any k gives 2 tokens."""
    result = {"completed": 100, "total_input_tokens": 100 * prompt, "total_output_tokens": 20_000}
    result |= {"mean_tpot_ms": tpot_ms, "mean_ttft_ms": ttft_ms, "duration": seconds}
    if k:
        result |= {"spec_decode_num_drafts": 9950, "spec_decode_draft_tokens": 9950 * k}
        result["spec_decode_accepted_tokens"] = 9950
    return write(f"{name}.json", [result | fields])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_published_report(run, case):
    result = run.json(*(TABLES / word if (TABLES / word).exists() else word for word in case["args"].split()))
    for path, value in case["expect"].items():
        found = reduce(lambda item, key: item[int(key) if key.isdigit() else key], path.split("."), result)
        assert found == pytest.approx(value, rel=0.002), case["why"]


def test_sglangs_benchmarks_count_their_prefill_once(run):
    files = [(flag, TABLES / f"sglang-{kind}-{load}.jsonl") for flag, kind in (("--from-bench", "plain"), ("--draft-bench", "k3")) for load in (1, 8)]  # fmt: skip
    profile = run.json("profile", *(word for pair in files for word in pair), "--out", "p.toml")
    assert not any("counted twice" in note for note in profile["notes"])
    # A round gives 2.2 tokens of 23 ms. The other requests' prefills are taken out of that.
    round_ms = simlab.estimate(0.5, "p.toml", batch_size=8)["round_ms"][2]
    assert 0.9 * 2.2 * 23 < round_ms < 0.98 * 2.2 * 23


@pytest.mark.parametrize(
    ("name", "speedups"),
    [
        ("decode-seconds", (25 / 15.6, 25 / 16.7)),
        ("seconds-a-token", (1.25 / 0.78, 1.25 / 0.83)),
        ("thousands-dot", (1464 / 940, 1360 / 940)),
        ("excel-french", (1464.2 / 940.5, 1360.1 / 940.5)),
        ("thousands-k", (1500 / 1100, 980 / 1100)),
        ("thousands-comma", (1664 / 940, 1560 / 940)),
        ("mixed-units", (1200 / 800, 1200 / 850)),
        ("ratio-cells", (1.6, 1.5)),
        ("warm-up", ((1 / 40 + 1 / 41) / (1 / 44 + 1 / 45), (1 / 40 + 1 / 41) / (1 / 36 + 1 / 37))),
    ],
)
def test_numbers_and_units(name, speedups):
    advice = simlab.advise(TABLES / f"{name}.csv", method="mtp")
    assert ran(advice) == pytest.approx(dict(zip((2, 4), speedups)), rel=1e-3) and advice.speculate


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("two-models", {("Qwen-8B", None): {2: 0.9, 4: 0.8}, ("Qwen-72B", None): {2: 20 / 12, 4: 22 / 12}}),
        ("two-gpus", {("hardware 4090", None): {2: 1.5, 4: 1.6}, ("hardware P40", None): {2: 26 / 30, 4: 22 / 30}}),
        ("two-rates", {("request rate 1", None): {2: 10 / 6, 4: 10 / 5.5}, ("request rate 16", None): {2: 30 / 34, 4: 30 / 42}}),
        ("one-baseline", {(None, 1): {3: 10.8 / 4.4}, (None, 32): {}, (None, 64): {}}),
    ],
)  # fmt: skip
def test_unlike_runs_are_cases(name, cases):
    advice = simlab.advise(TABLES / f"{name}.csv", method="mtp")
    assert cases == by_case(advice)
    assert ("But it loses for" in advice.reason) == (name != "one-baseline")


def test_a_column_of_unknown_meaning_is_a_condition_only_if_it_recurs(write):
    rows = [(0, 100, ""), (2, 110, "70%"), (0, 90, ""), (2, 95, "70%")]

    def advised(labels):
        text = "".join(f"{label},{k},{speed},{rate}\n" for label, (k, speed, rate) in zip(labels, rows))
        return simlab.advise(write("t.csv", f"rig,k,tok_s,acceptance\n{text}"))

    assert by_case(advised(["east", "east", "west", "west"])) == {
        ("east", None): {2: 1.1},
        ("west", None): {2: 95 / 90},
    }
    pooled = advised(["20.1", "21.4", "20.3", "21.6"])
    assert not pooled.cases and any("taken as repeats" in note for note in pooled.notes)


def test_an_unknown_option_of_the_drafter_shares_the_baseline(write):
    advice = simlab.advise(write("t.csv", "n_draft,draft_min,tps\n0,0,40\n8,1,60\n8,4,50\n16,1,56\n16,4,52"))
    assert by_case(advice) == {("draft_min 1", None): {8: 1.5, 16: 1.4}, ("draft_min 4", None): {8: 1.25, 16: 1.3}}


def test_outputs_of_nearly_one_length_are_one_case(write):
    rows = "".join(f"{tokens - k // 2},{k},{speed + k}\n" for tokens, speed in ((256, 40), (255, 40), (2048, 20)) for k in (0, 2))  # fmt: skip
    cases = simlab.advise(write("t.csv", f"output tokens,k,tok_s\n{rows}2048,2,22")).cases
    assert [ran(case)[2] for case in cases] == pytest.approx([1.05, 1.1])


def test_repeats_that_disagree_are_not_averaged(write):
    with pytest.raises(SimlabError, match="line 3 and .*line 4 have the same setting.*1.50 times"):
        simlab.advise(write("t.csv", "k,tok_s\n0,40\n2,60\n2,40\n"))
    cold = simlab.advise(write("t.csv", "k,tok_s\n0,12\n0,40\n0,40\n2,60\n"))
    assert ran(cold) == pytest.approx({2: 1.5}) and any(note.code == "warm-up" for note in cold.notes)
    files = [write(name, f"k,tok_s\n0,{plain}\n2,60\n") for name, plain in (("a.csv", 40), ("b.csv", 80))]
    assert [ran(case)[2] for case in simlab.advise(files).cases] == pytest.approx([1.5, 0.75])


def test_one_baseline_does_not_stand_for_several_loads_or_models(write):
    loads = write("loads.csv", "concurrency,k,tok_s\n1,2,60\n8,2,30\n")
    assert by_case(simlab.advise(loads, baseline_tok_s=40)) == {(None, 1): {2: 1.5}, (None, 8): {}}
    for text, name in (("concurrency,k,tok_s\n8,2,60\n64,2,30\n", "concurrency"), ("model,k,tok_s\nbig,2,60\nsmall,2,30\n", "model")):  # fmt: skip
        with pytest.raises(SimlabError, match=f"states no {name}"):
            simlab.advise(write("t.csv", text), baseline_tok_s=40)
    plain = write("plain.csv", "concurrency,tok_s\n1,40\n8,25\n")
    assert by_case(simlab.advise(loads, plain)) == {(None, 1): {2: 1.5}, (None, 8): {2: 1.2}}


@pytest.mark.parametrize("change", [{"prompt": 8000}, {"request_rate": 4}, {"model_id": "b"}, {"dataset_name": "b"}])
def test_a_benchmark_is_compared_only_with_its_like(write, change):
    usual = {"request_rate": 1, "model_id": "a", "dataset_name": "a"}
    runs = [bench(write, "a", 10, 2, **usual), bench(write, "b", 40, 2, **usual | change)]
    plain = [bench(write, "plain-b", 36, **usual | change), bench(write, "plain-a", 15, prompt=520, **usual)]
    assert [ran(case)[2] for case in simlab.advise(runs, plain).cases] == pytest.approx([1.5, 0.9])
    with pytest.raises(SimlabError, match="cannot be compared"):
        simlab.advise(runs[0], plain[0])
    with pytest.raises(SimlabError, match="cannot be compared"):
        simlab.profile_from_bench(plain[0], runs[0])


def test_the_request_rate_in_a_benchmarks_text(write):
    def result(rate, tpot_ms):
        return f"Traffic request rate: {rate}\n== Serving Benchmark Result ==\nSuccessful requests: 9\nMean TPOT (ms): {tpot_ms}\n"

    runs = simlab.read_runs(write("log", result("1.0", 10) + result("inf", 30)))
    assert [(dict(run.conditions)["request rate"], run.token_ms) for run in runs] == [("1", 10), ("unlimited", 30)]


def test_sglangs_mean_concurrency_is_no_condition(write):
    fields = {"backend": "sglang", "request_rate": 4}
    run, plain = bench(write, "a", 10, accept_length=2, concurrency=8.4, **fields), bench(write, "b", 15, concurrency=12.3, **fields)  # fmt: skip
    assert ran(simlab.advise(run, plain, k=2)) == pytest.approx({2: 1.5})


def test_under_load_whole_requests_decide_where_a_tokens_time_misleads(write):
    plain = bench(write, "plain", 30, seconds=20, max_concurrency=32)
    runs = [bench(write, "k1", 25, 1, seconds=17, max_concurrency=32), bench(write, "k3", 20, 3, ttft_ms=3000, seconds=23, max_concurrency=32)]  # fmt: skip
    advice = simlab.advise(runs, plain)
    assert advice.best_k == 1 and ran(advice) == pytest.approx({1: 20 / 17, 3: (100 + 199 * 30) / (3000 + 199 * 20)}, rel=1e-3)  # fmt: skip
    assert advice.under_load[1][2:4] == pytest.approx((1.5, 20 / 23)) and advice.runs[1].token_ms == 20
    agreeing = simlab.advise(runs[0], plain)
    assert ran(agreeing) == pytest.approx({1: 1.2}) and agreeing.predictions["speedup"].notna().all()


@pytest.mark.parametrize(
    ("text", "speedup"),
    [
        ("concurrency,k,TPOT,throughput\n64,0,40,1500\n64,2,30,1200", 0.8),
        ("qps,k,TPOT,E2E latency (s)\n8,0,40,10\n8,2,30,20", 0.5),
        ("qps,k,TPOT,throughput\n8,0,40,1600\n8,2,30,1600", 4 / 3),  # The server kept up.
        ("qps,k,TPOT,request throughput\n8,0,40,8\n8,2,30,6", 0.75),
        ("concurrency,k,TPOT,E2E latency (s)\n1,0,40,10\n1,2,20,9", 2),  # One request at a time is no load.
        ("k,time (s),output tokens\n0,10,400\n2,10,600", 1.5),
    ],
)
def test_a_table_under_load(write, text, speedup):
    advice = simlab.advise(write("t.csv", text))
    assert ran(advice) == pytest.approx({2: speedup}) and advice.speculate == (speedup > 1)


def test_a_set_rate_hides_the_speedup_from_the_throughput(write):
    advice = simlab.advise(write("t.csv", "qps,k,throughput\n8,0,1600\n8,2,1598"))
    assert advice.verdict == "open" and advice.best_k is None


@pytest.mark.parametrize("speed", [0.04, 4000])
def test_an_impossible_result_is_refused(write, speed):
    with pytest.raises(SimlabError, match="line 3: impossible result"):
        simlab.advise(write("t.csv", f"k,tok_s,acceptance\n0,40,\n2,{speed},70%"))


def test_the_answer_says_how_it_read_the_columns_and_takes_corrections(run, write):
    table = write("t.csv", "Länge;Dauer je Token;Quote;GB\n0;25;;20\n2;12,5;70;21\n")
    refusal = run.error("advise", table)
    assert "'Länge', 'Dauer je Token', 'Quote', 'GB'" in refusal and "--column" in refusal
    named = [f"--column={pair}" for pair in ("k=länge", "ms_per_token=Dauer je Token", "acceptance-rate=Quote")]
    text = " ".join(run("advise", "t.csv", *named).stdout.split())
    assert "In t.csv, simlab read 'Länge' as k, 'Dauer je Token' as ms_per_token, 'Quote' as acc" in text
    assert "It passed over 'GB'" in text and "measured at 2.00x" in text
    assert run.json("advise", table, *named)["columns"][0]["role"] == "k"
    profile = run.json("profile", "--from-bench", table, *named, "--out", "p.toml")
    assert profile["target_ms"] == 25 and "'Länge' as k" in profile["notes"][0]
    assert "Did you mean 'Quote'?" in run.error("advise", table, *named[:2], "--column", "acceptance_rate=Quota")
    assert "Did you mean 'tok_s'?" in run.error("advise", table, "--column", "toks=Quote")
    assert "ROLE=HEADING" in run.error("advise", table, "--column", "Quote")


@pytest.mark.parametrize(
    ("text", "columns", "speedup"),
    [
        ("k,vorher,nachher\n2,40,60", {"baseline": "vorher", "tok_s": "nachher"}, 1.5),
        ("k,speed\n0,30\n2,20", {"ms_per_token": "speed"}, 1.5),
        ("k,TPOT,mine\n0,30,40\n2,20,50", {"tok_s": "mine"}, 1.25),
        ("task,Baseline,k=2\ncode,30,20", ["ms_per_token=k=2"], 1.5),
        ("k,gpu,tok_s\n0,a,40\n2,b,60", "ignore=gpu", 1.5),
    ],
)
def test_a_given_role_overrules_the_heading(write, text, columns, speedup):
    assert ran(simlab.advise(write("t.csv", text), columns=columns)) == pytest.approx({2: speedup})


@pytest.mark.parametrize(
    "arguments",
    [
        "--k 3 --tok-s 63 --acceptance-rate 0.56",  # There is no baseline.
        "--k 3 --acceptance-rate 0.56",  # There is no time at all.
        "--k 6 --tok-s 30 --acceptance-rate 0.3 --baseline-tok-s 40",  # A shorter draft may pay.
        "loses.csv",
        "loads.csv",
        "--k 3 --acceptance-rate 0.4 --draft-ms 4 --target-ms 25",
    ],
)
def test_the_next_step_closes_an_open_verdict(run, write, arguments):
    write("loses.csv", "k,tok_s,acceptance\n0,40,\n6,30,0.3")
    write("loads.csv", "concurrency,k,tok_s,acceptance\n1,3,60,0.6\n8,3,40,0.6")
    advice = run.json("advise", *arguments.split(), "--method", "mtp", "--engine", "llamacpp")
    assert advice["verdict"] == "open" and not advice["speculate"]
    *launches, again = (shlex.split(line) for line in advice["next_step"].splitlines() if not line.startswith("#"))
    for words in launches:  # A server with these flags logs 100 rounds of 2 tokens, or 200 plain steps.
        assert words[:3] == ["llama-server", "-lv", "4"] and words[-3:-1] == ["|", "tee"]
        k = int(words[words.index("--spec-draft-n-max") + 1]) if "--spec-type" in words else 0
        counts = f"draft acceptance rate = {1 / k:.5f} ( 100 accepted / {100 * k} generated)\n" if k else ""
        write(words[-1], f"eval time = {3000 if k else 5000}.00 ms / 201 tokens\n{counts}")
    assert launches and again[0] == "simlab" and run.json(*again[1:])["verdict"] == "pays"


def test_the_next_step_after_a_benchmark_is_the_same_benchmark(write):
    step = simlab.advise(bench(write, "k2", 10, 2, model_id="org/big", request_rate=4), method="mtp").next_step
    assert "\nvllm serve org/big\n" in step and "--result-filename next-plain.json" in step
    assert step.endswith("k2.json --baseline next-plain.json --method mtp")


def test_checkpoints_that_differ_only_in_their_parent_folder_are_two_models(write):
    rows = [
        f"{name}/final,{k},{speed},{rate}"
        for name, plain in (("run1", 40), ("run2", 44))
        for k, speed, rate in ((0, plain, ""), (3, 60, "60%"))
    ]
    advice = simlab.advise(
        write("runs.csv", "\n".join(["model,k,tok/s,acceptance", *rows])), method="mtp", engine="vllm"
    )
    assert [case.predictions.set_index("k")["speedup"][3] for case in advice.cases] == pytest.approx([60 / 40, 60 / 44])
