"""The engines' drafters that need no model, against plain readings of their sources and against a real llama-server."""

import gzip
import json
import shlex

import numpy as np
import pytest
from conftest import A6000, DATA, LIVE, rounds_of
from ngram_rules import MapK, Mod, Simple, Suffix, VllmNgram, edited_requests, served

import simlab
from simlab.core import compiling
from simlab.drafters.specs import parse_drafter
from simlab.traces import encode

RULES = {"ngram-simple": Simple, "ngram-map-k": MapK, "ngram-mod": Mod, "suffix": Suffix, "lookup": VllmNgram}
SERVER_RUNS = json.loads(gzip.decompress((DATA / "llamacpp" / "ngrams.json.gz").read_bytes()))
STACKS = [*RULES, "ngram-simple+ngram-map-k+ngram-mod", "ngram-mod+suffix"]


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(encode, "GROUP_TOKENS", 400)


def drawn(names, k, random):
    """The spec of a stack with random options, and its plain rules."""

    def one(*values):
        return int(random.choice(values))

    specs, rules = [], []
    for name in names.split("+"):
        options = {
            "ngram-mod": {"match": one(1, 2, 4, 9), "min": one(0, 1, 5, 30), "max": one(1, 6, 20, 64)},
            "suffix": {"match": one(1, 3, 6, 24), "corpus": one(0, 1, 50, 300, 5000)},
            "lookup": {"ngram": one(3, 5), "min_ngram": one(1, 3)},
        }.get(name, {"n": one(1, 2, 3, 6), "m": one(3, 6, 20)})
        text = ",".join(f"{key}={value}" for key, value in options.items())
        specs.append(f"{name}:{text}" + ",match=latest,pad=1" * (name == "lookup"))
        rules.append(RULES[name](**options, **({"k": k} if name in ("suffix", "lookup") else {})))
    return "+".join(specs), rules


@pytest.mark.compiled
@pytest.mark.parametrize("names", STACKS)
def test_replay_equals_a_plain_reading_of_the_source(names):
    accepted = 0
    for seed in range(12):
        random = np.random.default_rng(seed)
        header, requests = edited_requests(seed)
        trace, k = simlab.Trace.from_requests(header, requests), int(random.choice([2, 5, 64]))
        spec, rules = drawn(names, k, random)
        expected = served(rules, requests, header["max_new_tokens"], k)
        result = simlab.replay(trace, f"static:k={k}", A6000, drafter=spec, compiled=seed % 4 > 0)
        assert trace.row_group_count > 1
        assert rounds_of(result) == [[*item[:3], 0] for item in expected], (seed, spec, k)
        accepted += result.summary["accepted"]
    assert accepted > 1000


@pytest.mark.parametrize("served_run", SERVER_RUNS, ids=lambda item: item["drafter"])
def test_replay_gives_a_real_servers_counts(served_run):
    requests = [
        {"id": str(i), "prompt": r["prompt"], "output": r["output"]} for i, r in enumerate(served_run["requests"])
    ]
    header = {"kind": "tokens", "eos": served_run["eos"], "max_new_tokens": served_run["max_new_tokens"]}
    rounds = simlab.replay(
        simlab.Trace.from_requests(header, requests),
        "static:k=64",
        A6000,
        drafter=served_run["drafter"],
        engine="llamacpp",
    ).rounds
    counts = rounds.groupby("id", sort=False)[["drafted", "accepted"]].sum().to_numpy().tolist()
    assert counts == [[request["drafted"], request["accepted"]] for request in served_run["requests"]]


def test_ngram_mod_clears_a_table_that_is_over_a_quarter_full():
    tokens = np.random.default_rng(0).integers(1, 150_000, 1_300_000).tolist()
    parts = (tokens[:1_000_000], tokens[1_000_000:])
    requests = [{"id": str(i), "prompt": part, "output": part[50:80]} for i, part in enumerate(parts)]
    trace = simlab.Trace.from_requests({"kind": "tokens"}, requests)
    result = simlab.replay(trace, "static:k=4", A6000, drafter="ngram-mod:match=2,min=1,max=4")
    assert result.requests["drafted"][0] > 0 == result.requests["drafted"][1]


@pytest.mark.parametrize("seed", range(4))
def test_ngram_mod_that_is_cleared_again_and_again(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(20, 400, 12)
    requests = [
        {"id": str(i), "prompt": [1, 2, 3], "output": random.integers(1, 9, n).tolist()} for i, n in enumerate(sizes)
    ]
    trace = simlab.Trace.from_requests({"kind": "tokens", "max_new_tokens": 400}, requests)
    expected = served([Mod(match=2, min=1, max=9)], requests, 400, 2)
    result = simlab.replay(trace, "static:k=2", A6000, drafter="ngram-mod:match=2,min=1,max=9")
    assert rounds_of(result) == [[*item[:3], 0] for item in expected]


class ByMatch(simlab.Policy):
    def limit(self, draft):
        return draft.match_length


@pytest.mark.compiled
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("name", ["lookup", "suffix"])
def test_a_policy_reads_the_match_length_before_it_drafts(name, compiled):
    header, requests = edited_requests(1)
    spec, (rule,) = drawn(name, 8, np.random.default_rng(4))
    trace = simlab.Trace.from_requests(header, requests)
    rounds, lengths = simlab.replay(trace, ByMatch, A6000, drafter=spec, compiled=compiled).rounds, set()
    for request, (_, own) in zip(requests, rounds.groupby("id", sort=False)):
        for start, drafted in zip(own["start"], own["drafted"]):
            rule.draft(request["prompt"] + request["output"][:start])
            assert drafted == min(rule.match, 8, header["max_new_tokens"] - start - 1)
            lengths.add(drafted)
        rule.finish(request["prompt"], request["output"])
    assert len(lengths) > 2


@pytest.mark.slow
def test_a_sweep_of_drafters_equals_their_replays_on_any_number_of_threads(monkeypatch):
    trace = simlab.Trace.from_requests(*edited_requests(2))
    drafters, tables = ["ngram-simple:n=2..3,m=8/16", "ngram-mod:match=2/3,min=1", "suffix"], []
    for threads in (1, 5):
        monkeypatch.setattr("os.sched_getaffinity", lambda pid, count=threads: range(count), raising=False)
        tables.append(simlab.sweep(trace, "static:k=1..9", [A6000, "a6000-qwen2.5-7b"], drafter=drafters))
    table = tables[0]
    assert table.equals(tables[1]) and table["drafter"].nunique() == 7 and len(simlab.best(table)) == 14
    assert sum("in the trace's order" in note for note in table.attrs["notes"]) == 2
    for row in table.sample(8, random_state=0).itertuples():
        assert simlab.replay(trace, row.policy, row.hardware, drafter=row.drafter).speedup == pytest.approx(row.speedup)


def test_show_has_the_rejected_tokens_of_a_late_request():
    header, requests = edited_requests(3)
    rule, last = MapK(2, 6), requests[-1]
    drafts, draft = [], rule.draft
    rule.draft = lambda history: drafts.append(draft(history)) or drafts[-1]
    served([rule], requests[:-1], header["max_new_tokens"], 6)
    drafts.clear()
    rounds = [item for item in served([rule], [last], header["max_new_tokens"], 6) if item[1]]
    tails = [own[accepted:drafted] for own, (_, drafted, accepted, _) in zip(filter(None, drafts), rounds)]
    trace = simlab.Trace.from_requests(header, requests)
    spans = simlab.trajectory(trace, "static:k=6", last["id"], drafter="ngram-map-k:n=2,m=6")
    expected = ["".join(f"[{token}]" for token in tail) for tail in tails if tail]
    assert expected and [span.text for span in spans if span.kind == "rejected"] == expected


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["ngram-simple", "ngram-map-k", "ngram-mod"])
def test_recommend_searches_a_drafter_and_its_flags_are_what_it_replayed(name):
    trace = simlab.Trace.from_requests(*edited_requests(2, count=4))
    profile = simlab.Profile(target_ms=50, verify_ms={4: 50, 16: 51, 65: 55})
    result = simlab.recommend(trace, profile, "llamacpp", drafter=name)
    kind, *flags = zip(*[iter(shlex.split(result.settings))] * 2)
    values = {flag.rpartition("-")[2]: value for flag, value in flags}
    spec = f"{name}:" + ",".join(f"{key}={value}" for key, value in values.items())
    assert kind == ("--spec-type", name) and all(flag.startswith(f"--spec-{name}-") for flag, _ in flags)
    drafters = spec, result.drafter, name
    replayed = [
        simlab.replay(trace, "static:k=64", profile, drafter=one, engine="llamacpp").speedup for one in drafters
    ]
    assert replayed[0] == replayed[1] == pytest.approx(result.speedup) and result.speedup > replayed[2]


def test_recommend_keeps_the_options_that_are_given():
    trace = simlab.Trace.from_requests(*edited_requests(2, count=4))
    assert (
        "--spec-ngram-simple-size-n 5 "
        in simlab.recommend(trace, A6000, "llamacpp", drafter="ngram-simple:n=5").settings
    )
    result = simlab.recommend(trace, A6000, "vllm", drafter="suffix:match=12")
    config = json.loads(shlex.split(result.settings)[1])
    assert (config["method"], config["suffix_decoding_max_tree_depth"]) == ("suffix", 12)
    assert result.policy == f"static:k={config['num_speculative_tokens']}"


def test_where_nothing_pays_the_best_form_that_drafts_is_named(live):
    profile, drafters = simlab.Profile(target_ms=1, verify_ms={2: 3}), "ngram-simple:n=1/2/3/30,m=4"
    result, table = (
        simlab.recommend(live, profile, "llamacpp", drafter=drafters),
        simlab.sweep(live, "static:k=4", profile, drafter=drafters),
    )
    assert not result.speculate and result.drafter == table["drafter"][table[table["drafted"] > 0]["speedup"].idxmax()]


def test_the_command_line_compares_drafters(run):
    options = ("--policy", "static:k=4/8", "--hardware", A6000, "--drafter", "recorded", "--plot", "drafters.png")
    text = run("sweep", LIVE, *options, "--drafter", "ngram-simple:n=2..3,m=8/16").stdout
    assert "is SmolLM2-135M-Instruct" in text and text.count("\nngram-simple:n=") == 4


@pytest.mark.parametrize(
    ("drafter", "policy", "cause"),
    [
        ("ngram-simpel", "static", "Did you mean 'ngram-simple'"),
        ("ngram-mod:n=3", "static", "Unknown ngram-mod option"),
        ("ngram-map-k:m=0", "static", "must lie between 1 and"),
        ("suffix:corpus=99999999999", "static", "the limit"),
        ("ngram-simple:n=2..6", "static", "stands for 5 drafters"),
        ("ngram-mod:match=1..1000,max=1..1000", "static", "the limit"),
        ("ngram-mod+", "static", "Unknown drafter"),
        ("ngram-mod", "oracle", "the oracle plans"),
        ("suffix", "confidence", "lacks the signal 'confidence'"),
    ],
)
def test_mistakes_are_named(run, drafter, policy, cause):
    assert cause in run.error("replay", LIVE, "--drafter", drafter, "--policy", policy, "--hardware", A6000)


@pytest.mark.compiled
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("drafter", ["lookup:ngram=4", "lookup:match=latest,pad=1", "ngram-simple:n=3,m=9"])
def test_a_small_table_needs_no_machine_code(drafter, seed, monkeypatch):
    header, requests = edited_requests(seed, count=2)
    row_group, own = simlab.Trace.from_requests(header, requests).row_group(0), parse_drafter(drafter)
    entries, lengths = own.table(row_group).entries, own.signal(row_group, "match_length")
    monkeypatch.setenv("SIMLAB_COMPILE", "never")
    monkeypatch.setattr(compiling.Compilable, "dispatcher", property(lambda self: pytest.fail(self.__name__)))
    assert np.array_equal(own.table(row_group).entries, entries) and lengths.any()
    assert np.array_equal(own.signal(row_group, "match_length"), lengths)
