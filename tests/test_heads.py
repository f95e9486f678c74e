"""Heads from end to end: recording them, and replay against the live decoder."""

import gc
import itertools
import json
import shutil
import warnings
import weakref
from collections import Counter
from functools import cache

import pytest
from live_checks import PROFILE, SPECS, TOKENS, both_ways, homogeneous

import simlab

torch = pytest.importorskip("torch")

from mtp_checkpoints import FAMILIES, write_pair  # noqa: E402
from tiny_heads import EXPECTED, HEADS, TARGET, VARIANTS, save_head, seeded_weights, stored  # noqa: E402

from simlab.recording import trees  # noqa: E402
from simlab.recording.drafters import head as heads  # noqa: E402
from simlab.recording.models.heads import drafting  # noqa: E402

PROMPTS = HEADS / "prompts.jsonl"
# A folder of data/heads, or a family of mtp_checkpoints.
PAIRS = ["eagle3", "dflash", "dflash2", "dspark-vanilla", "dspark-rnn", "dspark-speculators", *FAMILIES]
HEAD = ("--target", TARGET, "--prompts", PROMPTS, "--drafter")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @cache
    def make(name):
        paths = write_pair(tmp_path_factory.mktemp("pair"), name) if name in FAMILIES else (TARGET, HEADS / name)
        pair = simlab.Pair(*paths, dtype="float32")
        return pair, pair.record(PROMPTS, TOKENS, TOKENS, limit=2)

    return make


def drafts(proposals):
    return [proposal["draft"] for proposal in proposals]


def within_budget(expected):
    return [draft[: len(expected) - start] for start, draft in enumerate(expected)]


def all_drafts(trace):
    return [(request["output"], drafts(request["proposals"])) for request in trace.requests()]


def test_exported_recordings_equal_the_authors_drafts(run, tmp_path):
    def exported(name, *options):
        run("record", *HEAD, HEADS / name, "--max-new-tokens", 48, *options, "--out", f"{name}.parquet")
        run("export", f"{name}.parquet", "--out", f"{name}.jsonl")
        return map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines())

    chain_header, *chains = exported("eagle3", "--depth", 6)
    block_header, *blocks = exported("dflash", "--block-size", 4, "--block-size", 8)
    assert (chain_header["kind"], chain_header["method"], block_header["widths"]) == ("head", "eagle3", [8, 4])
    for chain, block, expected in zip(chains, blocks, EXPECTED, strict=True):
        assert chain["output"] == block["output"] == expected["output"]
        assert drafts(chain["proposals"]) == within_budget(expected["eagle3"])
        assert drafts(block["proposals"]) == within_budget(expected["dflash_8"])
        assert drafts(block["narrower"]["4"]) == within_budget(expected["dflash_4"])
        assert (chain["proposals"][1]["passes"], block["proposals"][1]["passes"]) == ([1, 2, 3, 4, 5, 6], [1] * 7)


@pytest.mark.parametrize("name", ["eagle3", "dflash", "qwen", "gemma-edge"])
def test_a_text_read_in_small_pieces_gives_the_same_drafts(recorded, monkeypatch, name):
    pair, whole = recorded(name)
    monkeypatch.setattr(trees, "STARTS", 7)
    monkeypatch.setattr(heads, "BLOCK_ROWS", 20)
    monkeypatch.setattr(drafting, "PREFILL_TOKENS", 3)
    assert all_drafts(pair.record(PROMPTS, TOKENS, TOKENS, limit=2)) == all_drafts(whole)


def test_a_requests_states_and_caches_go_when_it_is_done(recorded, monkeypatch):
    pair, sessions, alive, take = recorded("eagle3")[0], weakref.WeakSet(), [], drafting.TappedSession.take

    def counting(session, *arguments):
        sessions.add(session)
        alive.append(len(sessions))
        return take(session, *arguments)

    monkeypatch.setattr(drafting.TappedSession, "take", counting)
    gc.disable()
    try:
        pair.record(PROMPTS, 6, 3)
    finally:
        gc.enable()
    assert alive == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "spec"),
    list(zip(itertools.cycle(["eagle3", "dflash"]), SPECS)) + [("eagle3", "cost-aware"), ("dflash", "oracle:max=8")],
)
def test_every_policy_equals_the_live_decoder(recorded, name, spec):
    rounds = [item for _, item in both_ways(*recorded(name), spec)]
    assert all((item.draft, item.passes) == ([], 0) for item in rounds if item.start == 0)


@pytest.mark.parametrize("name", PAIRS)
def test_each_family_equals_the_live_decoder(recorded, name):
    rounds = [item for _, item in both_ways(*recorded(name), "static:k=3")]
    assert any(0 < item.accepted < len(item.draft) for item in rounds)
    both_ways(*recorded(name), "llamacpp:p_min=0.3,max=4")


def test_a_policy_reads_a_heads_own_signal_live(recorded):
    class Doubting(simlab.Policy):
        max = 6

        def stop(self, draft):
            return draft.acceptance < 0.5

    assert len({len(item.draft) for _, item in both_ways(*recorded("dspark-vanilla"), Doubting())}) > 2


def test_a_narrower_width_replays_as_it_runs(recorded):
    both = simlab.record(TARGET, HEADS / "dflash", PROMPTS, max_new_tokens=TOKENS, block_size=[8, 4])
    narrow = simlab.Pair(TARGET, HEADS / "dflash", block_size=4)
    narrow.decoding["drafter"] = "recorded:width=4"
    assert max(len(item.draft) for _, item in both_ways(narrow, both, "static:k=9")) == 3
    with pytest.raises(simlab.SimlabError, match="one width"):
        simlab.generate(TARGET, HEADS / "dflash", PROMPTS, block_size=[8, 4])


def test_one_recording_of_a_causal_block_answers_narrower_widths(tmp_path):
    path = shutil.copytree(HEADS / "dflash", tmp_path / "causal")
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | {"is_causal": True}))
    narrow = simlab.Pair(TARGET, path, block_size=3)
    narrow.decoding["drafter"] = "recorded:width=3"
    rounds = both_ways(narrow, simlab.record(TARGET, path, PROMPTS, max_new_tokens=TOKENS, limit=2), "static:k=9")
    assert max(item.accepted for _, item in rounds) == 2


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_drafts_and_outputs_end_at_an_eos(tmp_path, name):
    target = shutil.copytree(TARGET, tmp_path / "target")
    (target / "generation_config.json").write_text('{"eos_token_id": 81}')
    pair = simlab.Pair(target, HEADS / name)
    trace = pair.record(PROMPTS, TOKENS, 6)
    rounds = [item for _, item in both_ways(pair, trace, "static:k=6")]
    assert any(item.draft[-1:] == [81] and len(item.draft) < 6 for item in rounds)
    uncut = simlab.replay(trace, "static:k=6", PROFILE, drafter="recorded:past_eos=1").rounds
    assert uncut[["start", "accepted"]].to_numpy().tolist() == [[item.start, item.accepted] for item in rounds]
    assert uncut.drafted.tolist() == [min(6, TOKENS - item.start - 1) if item.start else 0 for item in rounds]


@pytest.mark.parametrize("kind", ["lfm2", "mistral"])
def test_a_target_whose_cache_slides_or_holds_a_state(models, tmp_path, kind):
    variant = next(item for item in VARIANTS.values() if "llama3" in item["name"])
    config = variant["config"] | {"vocab_size": 24, "draft_vocab_size": 4}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}
    weights = seeded_weights(variant["shapes"] | {"d2t": [4], "lm_head.weight": [4, 32]}, 24)
    pair = simlab.Pair(models.path(kind), save_head(tmp_path, config, weights))
    trace = pair.record(["w1 w2 w3", "w4", "w5 w6 w7 w8"], TOKENS, 3)
    assert any(item.accepted for _, item in both_ways(pair, trace, "static:k=3"))


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_sampled_traces_match_live_sampling(name):
    samples, prompt, policy = 160, [85, 53, 40, 23, 16, 72, 4, 61], "static:k=2"
    pair = simlab.Pair(TARGET, HEADS / name, temperature=0.15, top_k=4)
    rounds = simlab.replay(pair.record([{"prompt": prompt}] * samples, 4, 2, batch_size=200), policy, PROFILE).rounds
    replayed = Counter(rounds[rounds["start"] == 1]["accepted"])
    runs = (pair.decode(str(number), prompt, simlab.parse_policy(policy), 4) for number in range(samples))
    live = Counter(run.rounds[1].accepted for run in runs)
    assert min(replayed[accepted] for accepted in range(3)) > 10 and homogeneous(replayed, live) > 0.01


def test_shards_completions_and_a_resumed_run_give_the_same_trace(tmp_path, monkeypatch):
    def record(**options):
        settings = {"max_new_tokens": 10, "block_size": [8, 3], "temperature": 0.5, "seed": 3}
        return simlab.record(TARGET, HEADS / "dflash", PROMPTS, **settings | options)

    def tokens(trace):
        return all_drafts(trace), [drafts(request["narrower"]["3"]) for request in trace.requests()]

    whole = record()
    assert tokens(simlab.merge_traces([record(shard=f"{index}/2") for index in (1, 0)])) == tokens(whole)
    greedy = record(draft_sampling="greedy")
    for trace in (whole, greedy):
        assert tokens(simlab.record(None, HEADS / "dflash", completions=trace, block_size=[8, 3])) == tokens(trace)
    assert tokens(greedy) != tokens(whole)

    read, done = heads.read_starts, []

    def failing(grower, item, plan):
        done.append(item.id)
        if len(done) == 3:
            raise KeyboardInterrupt
        return read(grower, item, plan)

    monkeypatch.setattr(heads, "read_starts", failing)
    with pytest.raises(KeyboardInterrupt):
        record(out=tmp_path / "t.parquet")
    assert tokens(record(out=tmp_path / "t.parquet")) == tokens(whole) and done == ["0", "1", "2", "2", "3"]


def test_mistakes_are_refused_before_the_target_decodes(run, tmp_path):
    assert "takes no --block-size" in run.error("record", *HEAD, HEADS / "eagle3", "--block-size", 4, "--out", "t")
    assert "between 2 and" in run.error("record", *HEAD, HEADS / "dflash", "--block-size", 1, "--out", "t")
    empty = save_head(tmp_path / "empty", stored("eagle3")[0], {})
    assert "no lm_head" in run.error("record", *HEAD, empty, "--out", "t")
    assert not list(tmp_path.glob("t.partial/output*"))
    assert "async" in run.error("generate", *HEAD, HEADS / "eagle3", "--schedule", "async")


def test_validation_refuses_two_widths_before_it_records(monkeypatch):
    monkeypatch.delattr(simlab.Pair, "record")
    with pytest.raises(simlab.SimlabError, match="one width"):
        simlab.validate(TARGET, HEADS / "dflash", PROMPTS, block_size=[8, 4])


def test_a_depth_that_cuts_the_block_is_pointed_out():
    def warned(record, *arguments, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            record(*arguments, max_new_tokens=3, limit=1, **options)
        return any("--depth 7 takes no more passes" in str(warning.message) for warning in caught)

    assert [warned(simlab.record, TARGET, HEADS / "dflash", PROMPTS, depth=depth) for depth in (6, 7)] == [True, False]
    assert not warned(simlab.Pair(TARGET, HEADS / "dflash").record, PROMPTS, depth=2)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_profile_and_validate(run, name):
    sizes = ("--repeats", 2, "--context", 16, "--long-context", 32, "--widths", "2/4", "--batch-sizes", 2)
    run("profile", "--target", TARGET, "--drafter", HEADS / name, *sizes, "--out", "p.toml")
    profile = simlab.load_profile("p.toml")
    assert profile.draft_ms > 0 and profile.batch[2].draft_ms > 0 and profile.draft_prefill_token_ms > 0
    assert list(profile.width_factor) == ([2, 4, 8] if name == "dflash" else [])
    options = ("--max-new-tokens", 12, "--limit", 2, "--repeats", 1, "--policy", "static:k=3", "--policy", "heuristic")
    results = run.json("validate", *HEAD, HEADS / name, *options)["results"]
    assert [result["rounds_match"] for result in results] == [True, True]
