"""The flags do what was replayed, for a pair that the engine loads, or there is a refusal that says why."""

import json
import re
import shlex
import subprocess
from types import SimpleNamespace

import click
import pytest
from conftest import A6000, DATA
from fake_machine import PROMPTS, machine_fixture, write_model  # noqa: F401

import simlab
from simlab.cli import cli
from simlab.drafters.specs import drafter_for
from simlab.engines import BUILT_IN_ENGINES, shell
from simlab.engines.base import ENGINES, Drafting, drafting_of
from simlab.engines.llamacpp.models import Models
from simlab.engines.pairs import LAYER_IDS

A100 = "a100-vllm-llama3.1-8b-eagle3"
GGUF, EAGLE3 = "smollm2-1.7b-135m-gguf", "smollm2-135m-eagle3"


@pytest.mark.parametrize("name", cli.commands)
def test_no_command_drops_a_repeated_option(run, name):
    options = [item for item in cli.commands[name].params if isinstance(item, click.Option)]
    for option in (item for item in options if not item.multiple and not item.is_flag):
        first, last = option.opts[0], option.opts[-1]
        assert "is given 2 times" in run.error(name, first, "1", last, "2"), first
    for option in (item for item in options if item.secondary_opts):
        assert "is given 2 times" in run.error(name, option.opts[0], option.secondary_opts[0])


def test_repeated_groups_are_all_kept(run):
    sizes = simlab.trace_info(EAGLE3)["groups"]
    first, second, *_ = sizes
    command = ("sweep", EAGLE3, "--policy", "static:k=2", "--hardware", A6000, "--group", first, "--group")
    assert run.json(*command, second)["rows"][0]["requests"] == sizes[first] + sizes[second]
    assert "has no group 'none'" in run.error(*command, "none")


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize(
    "word", [r"C:\a\b.gguf", r"C:\my models\b.gguf", "C:\\my models\\", '{"a": "b\\"c"}', "", "#1"]
)
def test_words_are_quoted_as_windows_reads_them(windows, word):
    line = shell.join(["-m", word])
    assert shell.split(line) == ["-m", word]
    assert word == "#1" or line == subprocess.list2cmdline(["-m", word])


def test_pasted_flags_are_quoted_for_windows(windows, machine):
    assert shell.join(["R&D's.gguf"]) == '"R&D\'s.gguf"'
    for engine in ("llamacpp", "vllm", "sglang", "mlx"):
        assert "'" not in ENGINES[engine].settings_at(2, Drafting(model=r"C:\my models\small"))
    models = Models(machine.target, machine.drafter, machine.folder, r"--lora C:\a\b.gguf")
    command = models.command(models.settings_at(2))
    assert f'-md "{machine.drafter}"' in command and r"--lora C:\a\b.gguf" in command


def retold(trace, **header):
    trace = simlab.load_trace(trace)
    return simlab.Trace.from_requests(trace.header.fields() | header, trace.requests())


def value_of(flag, settings):
    words = shlex.split(settings, comments=True)
    return words[words.index(flag) + 1] if flag in words else None


def refusals(trace, engines=BUILT_IN_ENGINES, **options):
    """Return what each engine that refuses the trace says."""
    said, trace = {}, simlab.load_trace(trace)
    trace = trace.take([0, 1][: len(trace)])  # A search of more requests would show nothing more.
    for engine in engines:
        try:
            simlab.recommend(trace, A6000, engine, **options)
        except simlab.SimlabError as refusal:
            said[engine] = str(refusal)
    return said


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("engine", "load", "flag", "limit"),
    [
        ("sglang", {"batch_size": 48}, "--max-running-requests", None),
        ("sglang", {"batch_size": 49}, "--max-running-requests", "49"),
        ("sglang", {"batch_size": [1, 64]}, "--max-running-requests", "64"),
        ("sglang", {"concurrency": [8, 64]}, "--max-running-requests", "64"),
        ("sglang", {"concurrency": 16, "max_batch": 8}, "--max-running-requests", "8"),
        ("sglang", {"rate": 0.5, "max_batch": 8}, "--max-running-requests", "8"),
        ("sglang", {"rate": 0.5}, "--max-running-requests", None),
        ("vllm", {"batch_size": 64}, "--max-num-seqs", None),
        ("vllm", {"batch_size": [1, 300]}, "--max-num-seqs", "300"),
        ("llamacpp", {"batch_size": 8}, "-np", "8"),
    ],
)
def test_the_server_runs_as_many_requests_as_were_priced(live, engine, load, flag, limit):
    result = simlab.recommend(live, A100, engine, **load)
    assert result.speculate and value_of(flag, result.settings) == limit
    assert not result.schedule_settings or value_of(flag, result.schedule_settings) == limit


@pytest.mark.slow
def test_a_rate_that_fills_sglangs_48_raises_the_limit():
    trace = simlab.synthetic_trace(0.95, requests=4, tokens=200, depth=2)
    batch = {size: {"target_ms": 10 + size / 4, "verify_ms": {3: 10 + size / 3}} for size in (4, 16, 64, 256)}
    profile = simlab.Profile(draft_ms=0.5, target_ms=10, verify_ms={3: 10}, prefill_token_ms=0.01, batch=batch)
    result = simlab.recommend(trace, profile, "sglang", rate=28)
    running = simlab.sweep_load(trace, result.policy, profile, rate=28, engine="sglang")["mean_running"].iloc[-1]
    assert 48 < running <= int(value_of("--max-running-requests", result.settings))


@pytest.mark.parametrize(("concurrency", "limit"), [(None, None), (128, "128")])
def test_advice_lifts_sglangs_limit_too(concurrency, limit):
    figures = {"k": 3, "tok_s": 63, "acceptance_rate": 0.56, "baseline_tok_s": 42, "method": "mtp"}
    advice = simlab.advise(engine="sglang", concurrency=concurrency, **figures)
    assert value_of("--max-running-requests", advice.settings) == limit


@pytest.mark.compiled
def test_sampled_drafts_are_refused_where_the_engine_drafts_greedily(live):
    sampled, greedy = retold(live, temperature=1.0), retold(live, temperature=1.0, draft_sampling="greedy")
    said = refusals(sampled)
    assert said.keys() == {"llamacpp", "sglang", "mlx"}
    assert all("--draft-sampling greedy" in text for text in said.values())
    assert refusals(sampled, ["llamacpp"], drafter="ngram-mod+recorded")
    assert not refusals(sampled, ["llamacpp"], drafter="ngram-simple:n=3,m=4") and not refusals(greedy)
    assert '"draft_sample_method": "probabilistic"' in simlab.recommend(sampled, A6000, "vllm").settings
    assert "draft_sample_method" not in simlab.recommend(greedy, A6000, "vllm").settings


@pytest.mark.parametrize("engine", ["llamacpp", "sglang", "mlx"])
def test_an_engines_rounds_are_not_replayed_with_drafts_that_it_would_not_make(live, run, engine):
    retold(live, temperature=1.0).save("sampled.parquet")
    common = ("sampled.parquet", "--policy", "static:k=2", "--hardware", A6000, "--engine")
    for command in (["replay"], ["sweep"], ["load", "--concurrency", 1]):
        assert "--draft-sampling greedy" in run.error(*command, *common, engine)
    assert run.json("replay", *common, "vllm") and run.json("replay", *common, "llamacpp", "--drafter", "ngram-mod")
    assert "has no 'suffix' drafter" in run.error("replay", *common, engine, "--drafter", "suffix")
    assert "None of these engines runs a diffusion drafter" in run.error("replay", "gpt2-roberta", *common[1:], engine)


@pytest.mark.parametrize(
    ("header", "refusing"),
    [
        ({"target_vocab_size": 1000, "drafter_vocab_size": 1000}, set()),
        ({"target_vocab_size": 1200, "drafter_vocab_size": 1000}, {"transformers", "vllm", "sglang", "llamacpp"}),
        ({"target": "Qwen/Qwen2.5-32B-Instruct", "drafter": "Qwen/Qwen2.5-1.5B"}, {"transformers", "vllm", "sglang"}),
        ({"target": "Qwen/Qwen3.5-27B"}, {"mlx"}),
        ({"target": "Qwen/Qwen3-Next-80B-A3B-Instruct"}, {"mlx"}),
        ({"drafter": r"C:\models\LFM2-350M"}, {"mlx"}),
        ({"target": "mine", "target_recurrent": True}, {"mlx"}),
        ({"target": "llama-taught-by-Qwen3.5", "target_recurrent": False}, set()),
        ({"target": "/opt/mamba/Qwen3-8B", "drafter": "Qwen3_0.6B"}, set()),
    ],
)
def test_a_pair_that_an_engine_refuses_gets_no_flags(live, header, refusing):
    assert refusals(retold(live, **header)).keys() == refusing


def test_a_gguf_drafter_is_named_as_each_engine_loads_it():
    assert value_of("--draft-model", simlab.recommend(GGUF, A6000, "mlx").settings) == "MLX_DRAFTER"
    with pytest.raises(simlab.SimlabError, match="cannot load the GGUF file other"):
        simlab.recommend(GGUF, A6000, "mlx", drafter_model="other.GGUF")
    assert value_of("--draft-model", simlab.recommend(GGUF, A6000, "mlx", drafter_model="a/b").settings) == "a/b"
    assert value_of("-md", ENGINES["llamacpp"].settings_at(2, Drafting(model="a/small.GGUF"))) == "a/small.GGUF"


def test_a_header_with_a_malformed_fact_is_refused(live):
    assert "'head_layers" in refusals(retold(live, head_layers={"read": "all"}), ["vllm"])["vllm"]


def test_a_recording_says_which_models_are_recurrent(models):
    target, drafter = models.pair("lfm2")
    first = simlab.record(target, None, ["a b c"], max_new_tokens=2)
    assert first.header.get("target_recurrent") is True
    # With no target, the drafter lends only its tokenizer, so the target's facts come from the first trace.
    for size, trace in ((999, retold(first, target_vocab_size=999)), (None, retold(first, target_vocab_size=None))):
        header = simlab.record(None, drafter, completions=trace, depth=1).header
        facts = [header.get(key) for key in ("target_vocab_size", "target_recurrent", "drafter_recurrent")]
        assert facts == [size, True, drafter.is_recurrent]


def test_a_gguf_recording_says_that_its_target_is_recurrent(machine):
    write_model(machine.target, "qwen35", recurrent=True)
    trace = simlab.record(machine.target, machine.drafter, PROMPTS[:1], llamacpp=machine.folder, max_new_tokens=4)
    assert (trace.header.get("target_recurrent"), trace.header.get("drafter_recurrent")) == (True, False)


@pytest.fixture
def head_trace(tmp_path):
    """Return a function that records a tiny head, with these changes to its config."""
    pytest.importorskip("torch")
    from tiny_heads import TARGET, save_head, stored

    def record(name, **changes):
        config, weights = stored(name)
        head = save_head(tmp_path / "head", config | changes, weights)
        return simlab.record(TARGET, head, DATA / "heads" / "prompts.jsonl", limit=1, max_new_tokens=8, depth=8)

    return record


def head_flags(trace, engine):
    drafter = drafter_for(trace.header)
    return ENGINES[engine].settings_at(2, drafting_of(drafter, None, None))


@pytest.mark.parametrize(
    ("name", "changes", "loads"),
    [
        ("eagle3", {}, True),
        ("eagle3", {"architectures": ["LlamaForCausalLM"]}, False),
        ("dflash", {}, True),
        ("dflash2", {}, True),
        ("dflash2-speculators", {}, False),
        ("dspark-vanilla", {}, True),
        ("dspark-speculators", {}, False),  # Its vocabulary is reduced.
    ],
)
def test_sglang_gets_flags_only_for_a_layout_that_it_loads(head_trace, name, changes, loads):
    said = refusals(head_trace(name, **changes), ["sglang"])
    assert not said if loads else "cannot load this" in said["sglang"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "refusing"),
    [
        ({}, set()),
        ({"drafter": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"}, {"sglang"}),
        ({"drafter": "RedHatAI/Qwen3-8B-speculator.eagle3"}, {"sglang"}),
        ({"drafter": "was-a-speculator", "head_layout": "LlamaForCausalLMEagle3"}, set()),
        ({"head_layout": "Qwen3Eagle3Model"}, {"sglang", "vllm"}),
    ],
)
def test_a_heads_layout_comes_from_the_header_or_else_its_name(header, refusing):
    assert refusals(retold(EAGLE3, **header), ["vllm", "sglang"]).keys() == refusing


@pytest.mark.parametrize(
    ("changes", "vllm_runs", "sglang_override"),
    [
        ({}, True, None),
        ({"eagle_config": {LAYER_IDS: [1, 3, 4]}}, True, None),  # These are the usual layers of this target.
        ({"eagle_config": {LAYER_IDS: [0, 2, 6]}}, False, None),
        ({"eagle_config": {LAYER_IDS: [0, 2, 6]}, LAYER_IDS: [1, 3, 7]}, True, None),
        ({LAYER_IDS: [1, 3, 7]}, True, {LAYER_IDS: [0, 2, 6]}),
        (
            {"target_layer_ids": [0, 2, 6], "eagle_config": {"use_aux_hidden_state": True}},
            True,
            {"use_aux_hidden_state": True, LAYER_IDS: [0, 2, 6]},
        ),
    ],
)
def test_eagle3_is_served_the_layers_that_were_recorded(head_trace, changes, vllm_runs, sglang_override):
    trace = head_trace("eagle3", **changes)
    said = refusals(trace, ["vllm"])
    assert not said if vllm_runs else f'Add "{LAYER_IDS}": [1, 3, 7] at the top' in said["vllm"]
    override = value_of("--json-model-override-args", head_flags(trace, "sglang"))
    assert (override and json.loads(override)["eagle_config"]) == sglang_override


@pytest.mark.parametrize(("read", "refusing"), [([5, 2, 4], {"vllm", "sglang"}), ([2, 4, 8], {"sglang"})])
def test_layers_that_an_engine_cannot_serve_are_refused(read, refusing):
    trace = retold(EAGLE3, head_layers={"read": read, "target_count": 8, "config_ids": read})
    assert refusals(trace, ["vllm", "sglang"]).keys() == refusing


def test_sglang_schedules_mtp_but_not_a_gemma_assistant():
    def schedule(engine, **header):
        trace = retold(EAGLE3, method="mtp", **header)
        lengths = {1: simlab.parse_policy("static:k=3"), 32: simlab.parse_policy("static:k=1")}
        return ENGINES[engine].settings_by_batch_size(lengths, drafting_of(drafter_for(trace.header), None, None))

    assert re.search("NEXTN --speculative-num-steps 3 .* --speculative-adaptive ", schedule("sglang", drafter="mtp")[0])
    assert schedule("sglang", head_layout="Gemma4AssistantForCausalLM") is None
    assert "CUDA" not in schedule("vllm", drafter="mtp")[1]


@pytest.mark.compiled
def test_several_drafters_are_ranked_each_at_its_own_cost(run):
    drafters = ["lookup:ngram=1", "recorded", "suffix"]
    alone = {name: simlab.recommend(GGUF, A100, "vllm", drafter=name) for name in drafters}
    ranked = sorted(alone.values(), key=lambda one: -one.speedup_with_prefill)
    for order in ([*drafters, "ngram-mod"], ["ngram-mod", *reversed(drafters)]):
        command = ["recommend", GGUF, "--hardware", A100, "--engine", "vllm", *(f"--drafter={name}" for name in order)]
        result = run.json(*command)
        *rows, left_out = result["by_drafter"]
        assert (result["settings"], result["speedup"]) == (ranked[0].settings, ranked[0].speedup)
        assert [(row["policy"], row["speedup"]) for row in rows] == [(one.policy, one.speedup) for one in ranked]
        assert left_out["drafter"] == "ngram-mod" and "llamacpp can run it" in left_out["left_out"]
    assert re.search(r"(?s)\nrecorded +static:k=\d+ +\d\.\d\d .*Left out ngram-mod: ", run(*command).stdout)


@pytest.mark.compiled
@pytest.mark.parametrize("load", [{"batch_size": [1, 16]}, {"concurrency": 4}])
def test_several_drafters_are_ranked_under_load(live, load):
    result = simlab.recommend(live, A100, "vllm", drafter=["recorded", "lookup:ngram=3"], **load)
    assert result.settings == simlab.recommend(live, A100, "vllm", **load).settings and len(result.by_drafter) == 2


def test_a_list_of_drafters_hides_no_mistake(live):
    assert "Did you mean 'lookup'" in refusals(live, ["vllm"], drafter=["recorded", "lokup"])["vllm"]
    said = refusals(live, ["mlx"], drafter=["suffix", "lookup"])["mlx"]
    assert "\nsuffix: mlx has no" in said and "\nlookup: mlx has no" in said


def test_a_best_length_at_the_limit_of_the_search_says_how_to_look_further():
    profile = simlab.Profile(draft_ms=0.5, target_ms=50, verify_ms={4: 50, 17: 50}, prefill_token_ms=0.1)

    def reason(acceptance, depth, engine="vllm"):
        trace = simlab.synthetic_trace(acceptance, requests=4, tokens=200, depth=depth)
        return simlab.recommend(trace, profile, engine).reason

    for engine in ("vllm", "llamacpp"):
        assert re.search("length, 4, is the trace's depth.*`simlab record .* --depth 16 ", reason(0.9, 4, engine))
    assert re.search("length, 16, is the longest that is searched.*static:k=16..32", reason(0.98, 32))
    assert "longer draft" not in reason(0.3, 16)


def test_the_command_to_record_deeper_runs(models, run):
    target, _ = models.pair("llama")
    simlab.record(target.name, target.name, ["a b c"], max_new_tokens=12, depth=2, out="my trace.parquet")
    reason = simlab.recommend("my trace.parquet", A6000, "vllm").reason
    run(*shlex.split(re.search("`simlab (.*)`", reason)[1]))
    assert "depth" not in simlab.recommend("deeper.parquet", A6000, "vllm").reason
