"""What is read from each form of log, however it was pasted."""

import json

import pytest
from conftest import DATA, as_saved

import simlab
from simlab import SimlabError, read_runs

LOGS = DATA / "logs"
THREE = {"k": 3, "position_rates": (0.7, 0.5, 0.3), "tokens_per_round": 2.5}
SGLANG_BENCH = {"engine": "sglang", "speculates": True, "tokens_per_round": 2.14, "concurrency": 8, "token_ms": 10}
EXPECTED = {
    "cut-character.log": {"k": 3, "tokens_per_round": 2.5},
    "docker-prefix.txt": {"k": 3, "tokens_per_round": 2.5, "token_ms": 12, "concurrency": 1},
    "heading-above-metrics.txt": {"k": 2, "tokens_per_round": 2.4},
    "ngram-mod-rare.log": {"steps": 850, "rounds": 7, "tokens_per_round": 1000 / 850, "token_ms": 45, "method": "ngram-mod"},
    "ngram-undrafted-steps.prom": {"steps": 1814, "rounds": 993, "tokens_per_round": 5376 / 1814},
    "vllm-ngram.log": {"tokens_per_round": 1.1875, "round_ms": 12.5, "acceptance_length": 2.5},
    "tail-of-log.log": {"round_ms": 70, "k": 3, "method": "mtp"},
    "speculative-example.log": {"k": 4, "tokens_per_round": 2.5, "token_ms": 19.8},
    "sglang-bench.txt": SGLANG_BENCH,
    "sglang-bench.jsonl": SGLANG_BENCH,
    "sglang-tree.log": {"tree": (3, 4, 16), "k": 3, "method": "eagle3", "round_ms": 20},
    "pmin-looks-static.json": {"is_static": False, "tokens_per_round": 2.49, "drafted": 1910, "steps": 1000},
    "k1-only.json": {"k": 1, "is_static": True, "tokens_per_round": 1.88},
    "fixed-overhead.json": {"tokens_per_round": 3.8, "round_ms": 22.35},
    "all-accepted.json": {"acceptance_rate": 1, "drafted": 200},
    "vllm-0.35.log": THREE | {"round_ms": 25, "verified": 4800},
    "vllm-0.35.prom": THREE,
    "vllm-0.9.log": THREE | {"round_ms": 25},
    "llamacpp.prom": THREE | {"engine": "llamacpp"},
    "llamacpp-acc-per-pos.log": THREE | {"token_ms": 20},
    "llamacpp-short-positions.log": {"k": 8, "tokens_per_round": 2.1, "is_static": True, "method": "draft_model"},
    "mtp-with-one-ngram-draft.log": {"method": "mtp", "rounds": 71, "accepted": 110, "drafted": 142, "steps": 72, "k": 2},
    "vllm-offline.txt": {"k": 2, "tokens_per_round": 2.4},
    "vllm-data-parallel.log": THREE | {"round_ms": 25},
    "metrics-lines-only.txt": {"round_ms": 33.33, "concurrency": None},
    "sglang-mtp.log": {"k": 3, "tokens_per_round": 3.1, "token_ms": 1000 / 60},
    "block-drafter.json": {"k": 4, "tokens_per_round": 2.944, "token_ms": 5.18},
}  # fmt: skip
PREFIXES = [
    "server-1  | ",
    "2026-03-01T10:00:{:02}.123456789Z ",
    "Mar 01 10:00:{:02} host python[812]: ",
    "[pod/serve-7d9f/main] ",
    "2026-03-01T10:00:{:02}Z stdout F ",
    "serve-7d9f main ",
    "> ",
    "    ",
    "{}:",
]
ABOVE = """# SpecDecoding metrics: why is it slow? {see below
The draft acceptance rate looks fine, and I may try --spec-draft-n-max 8 or num_speculative_tokens=7 next.
Drafts: 3

| k | tok/s | acceptance |
|---|---|---|
| 2-4 | varies | good |

```
"""
BELOW = "\n```\nAccepted tokens: few. Is the eval time right? Thanks, {name}\n"


def text_of(name):
    text = (LOGS / name).read_text(errors="replace")
    return json.dumps(json.loads(text), indent=2) if name.endswith(".json") else text


def check(path, expected, k=None):
    (run,) = read_runs(path, k)
    assert {name: getattr(run, name) for name in expected} == {
        name: value if isinstance(value, str | bool | None) else pytest.approx(value, rel=1e-3)
        for name, value in expected.items()
    }
    return run


@pytest.mark.parametrize("name", EXPECTED)
def test_each_log_gives_its_figures(name):
    json.dumps(check(LOGS / name, EXPECTED[name]).to_dict())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_log_reads_the_same_however_it_is_pasted(write, name):
    text = text_of(name)
    rows = text.splitlines()
    forms = ["\n".join(prefix.format(at % 60) + row for at, row in enumerate(rows, 7)) for prefix in PREFIXES]
    forms += [ABOVE + text + BELOW, "ggml_cuda_init: found 1 devices:\n" + text, *as_saved(text)]
    forms += ["\n".join(json.dumps({"log": row + "\n", "stream": "stderr"}) for row in rows)]
    for form in forms:
        check(write("log", form), EXPECTED[name])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("vllm-0.35.log", "Per-position acc", "Tree accepted: 9 tokens, Per-position verified: 1.0, 0.9, Per-position acc"),
        ("vllm-0.35.log", "tokens/s, Running", "tokens/s, Avg cached throughput: 5.0 tokens/s, Running"),
        ("vllm-0.35.prom", "vllm:spec_decode_num_drafts_total", "vllm:spec_decode_new NaN\nvllm:spec_decode_num_drafts_total"),
        ("docker-prefix.txt", "vllm-1  | Accepted", "vllm-1  | Rejected draft tokens: 1500\nvllm-1  | Accepted"),
        ("docker-prefix.txt", "32.00", "32.00\nPer-position verified (%):\n Position 0: 100\n Position 1: 99"),
        ("ngram-mod-rare.log", "#gen tokens", "#cut tokens = 3, #gen tokens"),
        ("cut-character.log", "generated), mean", "generated, 2 replayed), cut = 0.1, mean"),
        ("sglang-mtp.log", "accept len", "block accept len: 9.00, accept len"),
        ("vllm-offline.txt", "num_drafts", "num_skipped_drafts: 4\nmax_num_drafts: 9\nnum_drafts"),
        ("block-drafter.json", '"max_concurrency"', '"spec_decode_new": {"a": "}"}, "max_concurrency"'),
    ],
)  # fmt: skip
def test_a_new_field_does_no_harm(write, name, old, new):
    assert old in text_of(name)
    check(write("log", text_of(name).replace(old, new)), EXPECTED[name])


def test_each_stacked_drafter_has_its_own_counts():
    (other,) = read_runs(LOGS / "mtp-with-one-ngram-draft.log")[0].stacked
    assert (other.method, other.rounds, other.accepted, other.drafted) == ("ngram-mod", 1, 18, 68)


def test_timings_without_a_count_of_tokens_need_the_length():
    check(LOGS / "jq-timings.json", {"tokens_per_round": 3.742, "token_ms": 10.43}, k=4)
    with pytest.raises(SimlabError, match="Give --k"):
        read_runs(LOGS / "jq-timings.json")


def test_what_a_log_leaves_open_is_marked():
    assert "concurrency" in read_runs(LOGS / "metrics-lines-only.txt")[0].assumed
    assert "k" in read_runs(LOGS / "sglang-bench.txt")[0].assumed
    assert "k" not in check(LOGS / "sglang-bench.txt", {"k": 2, "tokens_per_round": 2.14}, k=2).assumed
    assert "over --k 2" in read_runs(LOGS / "cut-character.log", k=2)[0].caveat


@pytest.mark.parametrize("name", ["speculative-example.log", "sglang-bench.txt", "sglang-bench.jsonl"])
def test_a_speculative_run_is_no_baseline(name):
    with pytest.raises(SimlabError, match="ran with speculation"):
        simlab.profile_from_bench(LOGS / name)
    with pytest.raises(SimlabError, match="baseline"):
        simlab.advise(LOGS / "k1-only.json", baseline=LOGS / name)


def test_a_profile_from_a_table():
    with pytest.warns(simlab.SimlabWarning, match="no concurrency"):
        profile = simlab.profile_from_bench(LOGS / "sweep-table.csv")
    assert (profile.target_ms, profile.draft_ms) == pytest.approx((25, 6.25), rel=0.04)


def test_a_profile_spreads_a_drafts_cost_over_the_undrafted_steps(write):
    plain = write("plain.json", [{"mean_tpot_ms": 10, "max_concurrency": 1}])
    profile = simlab.profile_from_bench(plain, LOGS / "vllm-ngram.log")
    assert 10 + profile.round_overhead_ms + profile.draft_ms * 1200 / 3200 == pytest.approx(12.5)


@pytest.mark.parametrize(
    ("backend", "name", "cause"),
    [
        ("sglang", "sglang-tree.log", "trees"),
        ("sglang", "sglang-bench.txt", "how many"),
        ("vllm", "sglang-mtp.log", "on sglang"),
    ],
)
def test_runs_that_make_no_profile(write, backend, name, cause):
    plain = write("plain.json", [{"backend": backend, "mean_tpot_ms": 10, "max_concurrency": 1}])
    with pytest.raises(SimlabError, match=cause):
        simlab.profile_from_bench(plain, LOGS / name)


def test_import_points_to_advise(run):
    for name in ("vllm-0.35.log", "sweep-table.csv"):
        assert "simlab advise" in run.error("import", LOGS / name, "--out", "t")
