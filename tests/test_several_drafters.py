"""Several drafters as one recording, a further drafter on sampled outputs, and prompts with several turns."""

import json
import shutil
from collections import Counter

import pytest
from fake_machine import machine_fixture, write_model  # noqa: F401
from local_servers import Simulated

import simlab

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from tiny_heads import HEADS, TARGET  # noqa: E402
from tiny_models import PROMPTS, WORDS  # noqa: E402

from simlab.recording import local_stages  # noqa: E402

SHORT = {"max_new_tokens": 10, "depth": 3}
CHATS = [
    {"question_id": 81, "category": "writing", "turns": ["w1 w2", "w3", "w9 w9"]},
    {"question_id": 82, "category": "qa", "turns": ["w4 w5"]},
    {"question_id": 83, "category": "math", "turns": ["w6", "w7 w8"]},
]


def drafts(trace):
    return [
        (one["id"], one["output"], one.get("draft") or [proposal["draft"] for proposal in one["proposals"]])
        for one in trace.requests()
    ]


@pytest.fixture
def generated(monkeypatch):
    """The ids of the requests that the target has generated an output for."""
    ids, generate = [], local_stages.generate_outputs
    monkeypatch.setattr(
        local_stages, "generate_outputs", lambda *given: ids.extend(item.id for item in given[1]) or generate(*given)
    )
    return ids


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 6, "seed": 2}], ids=["greedy", "sampled"])
def test_three_drafters_cost_one_run_of_the_target(models, generated, tmp_path, sampling):
    target, drafters = models.pair()[0], [models.path(noise=noise) for noise in (0.08, 0.3, 0.02)]
    traces = simlab.record(target, drafters, PROMPTS, out=tmp_path / "all", **SHORT, **sampling)
    assert sorted(generated) == ["1", "2", "3", "4", "5"]
    assert {path.name for path in (tmp_path / "all").iterdir()} == {f"{path.name}.parquet" for path in drafters}
    for drafter, trace in zip(drafters, traces, strict=True):
        alone = simlab.record(target, drafter, PROMPTS, **SHORT, **sampling)
        assert list(trace.requests()) == list(alone.requests()) and trace.header == alone.header
    assert len({str(drafts(trace)) for trace in traces}) == 3


def test_heads_and_a_draft_model_from_the_command_line(run, generated, tmp_path):
    names = [TARGET, HEADS / "eagle3", HEADS / "dflash"]
    command = ["record", "--target", TARGET, "--prompts", HEADS / "prompts.jsonl", "--limit", 2, "--max-new-tokens", 8]
    command += [word for name in names for word in ("--drafter", name)]
    assert "--out is a folder" in run.error(*command, "--out", "all.parquet")
    printed = run(*command, "--out", "all").stdout
    assert len(generated) == 2 and [line.split()[1] for line in printed.splitlines()] == [
        f"all/{name.name}.parquet" for name in names
    ]
    for name in names:
        alone = simlab.record(TARGET, name, HEADS / "prompts.jsonl", limit=2, max_new_tokens=8)
        assert drafts(simlab.load_trace(tmp_path / "all" / f"{name.name}.parquet")) == drafts(alone)


def test_a_drafter_that_fails_can_be_left_out_without_running_the_target_again(models, generated, tmp_path):
    broken = shutil.copytree(models.path(noise=0.3), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    target, good = models.pair()[0], [models.path(noise=0.08), models.path(noise=0.02)]
    with pytest.raises(simlab.SimlabError, match="Cannot load the weights"):
        simlab.record(target, [broken, *good], PROMPTS, out=tmp_path / "all", **SHORT)
    assert len(simlab.record(target, good, PROMPTS, out=tmp_path / "all", **SHORT)) == 2
    assert len(generated) == len(PROMPTS) and len(list((tmp_path / "all").iterdir())) == 2


def test_drafters_of_one_name_get_a_file_each_and_no_file_of_the_users_is_lost(models, tmp_path):
    target, drafter = models.pair()
    traces = simlab.record(target, {"a/../x": drafter, "X": drafter}, PROMPTS[:1], out=tmp_path, **SHORT)
    assert [trace.source for trace in traces] == [str(tmp_path / "x.parquet"), str(tmp_path / "X-2.parquet")]
    (tmp_path / "mine.parquet").write_text("notes")
    with pytest.raises(simlab.SimlabError, match="would be lost"):
        simlab.record(target, {"mine": drafter, "y": drafter}, PROMPTS[:1], out=tmp_path, **SHORT)


def test_all_draft_greedily_if_one_cannot_sample(models):
    target, diffusion = models.block_pair("masked")
    options = {"temperature": 1.0, "block_size": 8, "sub_block_size": 4, **SHORT}
    with pytest.warns(simlab.SimlabWarning, match="Every drafter drafts greedily"):
        traces = simlab.record(target, [target, diffusion], PROMPTS[:2], **options)
    assert [trace.header.draft_sampling for trace in traces] == ["greedy", "greedy"]


def test_a_drafter_recorded_twice_on_one_sampled_output_scores_the_same(models):
    """Given the outputs, a draft is right with the chance min(1, q/p), which gives each count's mean and variance."""
    target, drafter = models.path(), models.path(noise=0.2)
    options = {"max_new_tokens": 24, "depth": 1}
    first = simlab.record(target, drafter, [{"id": n, "prompt": PROMPTS[n % 5]} for n in range(40)], temperature=1.3, **options)  # fmt: skip
    assert drafts(simlab.record(None, drafter, completions=first, **options)) == drafts(first)
    again = simlab.record(None, drafter, completions=first, seed=7, **options)
    greedy = simlab.record(None, drafter, completions=first, draft_sampling="greedy", **options)

    modules, chances = [transformers.AutoModelForCausalLM.from_pretrained(path) for path in (target, drafter)], []
    for one in first.requests():
        ids = torch.tensor([one["prompt"] + one["output"]])
        p, q = (
            (module(ids).logits[0, len(one["prompt"]) - 1 : -1] / 1.3).softmax(-1)[range(len(one["output"])), one["output"]]
            for module in modules
        )  # fmt: skip
        chances.append((q / p).clamp(max=1).detach())
    chance = torch.cat(chances)
    noise = 4 * float((chance * (1 - chance)).sum().sqrt()) / len(chance)
    sampled, resampled, unsampled = (simlab.trace_info(trace)["agreement"] for trace in (first, again, greedy))
    assert drafts(again) != drafts(first) and again.header.sampled_drafts
    assert (sampled, resampled) == pytest.approx((float(chance.mean()),) * 2, abs=noise)
    assert unsampled < chance.mean() - noise  # So the test can tell the two rules apart.


def test_sampled_outputs_without_their_target_or_under_other_settings_are_refused(models, write):
    target, drafter = models.pair()
    prompts = [{"id": n, "prompt": PROMPTS[n % 5]} for n in range(16)]
    trace = simlab.record(target, None, prompts, temperature=2.0, max_new_tokens=20)
    elsewhere = simlab.Trace.from_requests(trace.header.fields() | {"target": "a served model"}, trace.requests())
    with pytest.raises(simlab.SimlabError, match="Give --target.*--draft-sampling greedy"):
        simlab.record(None, drafter, completions=elsewhere, depth=1)
    with pytest.raises(simlab.SimlabError, match="sampled at --temperature 2"):
        simlab.record(target, drafter, completions=trace, temperature=0.5)
    with pytest.raises(simlab.SimlabError, match="outputs are greedy"):
        simlab.record(target, drafter, completions=simlab.record(target, None, PROMPTS[:1], **SHORT), temperature=0.3)
    rows = [{"prompt": one["prompt"], "output_token_ids": one["output"]} for one in trace.requests()]
    saved = write("saved.jsonl", rows)
    assert simlab.record(target, drafter, completions=saved, temperature=2.0, depth=1).header.sampled_drafts
    with pytest.raises(simlab.SimlabError, match="far less likely"):
        simlab.record(target, drafter, completions=saved, temperature=0.5, depth=1)


def test_turns_are_run_one_by_one_as_transformers_would(models, write):
    target, drafter = models.pair()
    tokenizer = transformers.AutoTokenizer.from_pretrained(target.name)
    tokenizer.chat_template = "{% for m in messages %}{{ 'w18' if m.role == 'user' else 'w19' }} {{ m.content }} {% endfor %}w19"  # fmt: skip
    chatting, path = simlab.Model(target.name, tokenizer=tokenizer), write("question.jsonl", CHATS)
    trace, expected = simlab.record(chatting, drafter, path, **SHORT), []
    for chat in CHATS:
        messages = []
        for turn in chat["turns"]:
            messages.append({"role": "user", "content": turn})
            ids = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)["input_ids"]
            output = target.module.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :].tolist()
            messages.append({"role": "assistant", "content": " ".join(WORDS[i] for i in output if i != 1)})
            expected.append((chat["category"], ids[0].tolist(), output))
    requests = list(trace.requests())
    assert [(one["group"], one["prompt"], one["output"]) for one in requests] == expected
    assert [one["id"] for one in requests] == ["81", "81/2", "81/3", "82", "83", "83/2"]
    shards = [simlab.record(chatting, drafter, path, shard=f"{index}/2", **SHORT) for index in range(2)]
    assert drafts(simlab.merge_traces(shards)) == drafts(trace)
    shards = [simlab.record(None, drafter, completions=trace, shard=f"{index}/2", **SHORT) for index in range(2)]
    assert drafts(simlab.merge_traces(shards)) == drafts(trace)
    live = simlab.generate(chatting, drafter, path, max_new_tokens=10, check=False)
    assert [(run.id, run.tokens) for run in live] == [(one["id"], one["output"]) for one in requests]


def test_a_server_answers_each_turn_once_for_several_drafters(tmp_path):
    with Simulated() as target, Simulated(is_draft_model=True) as small, Simulated() as twin:
        traces = simlab.record(target.url, [small.url, twin.url], CHATS, out=tmp_path, **SHORT)
        asked = Counter(json.dumps(body["prompt"]) for body in target.completions)
    assert len(list(tmp_path.iterdir())) == 2
    ours, theirs = (list(trace.requests()) for trace in traces)
    assert [asked[json.dumps(one["prompt"])] for one in ours] == [1] * 6
    assert [one["output"] for one in ours] == [one["output"] for one in theirs] == [one["draft"] for one in theirs]
    answer = bytes(ours[0]["output"]).decode().strip("\x02")
    assert bytes(ours[1]["prompt"]).decode() == f"[user] w1 w2\x02[assistant] {answer}\x02[user] w3\x02[assistant] "


def test_several_gguf_drafters_meet_the_same_outputs(machine, run, tmp_path):
    second = write_model(tmp_path / "second drafter.gguf")
    options = ["--prompts", machine.folder / "prompts.txt", "--limit", 2, "--max-new-tokens", 6]
    run("record", *machine.pair, "--drafter", second, *options, "--out", "all")
    ours, theirs = (simlab.load_trace(f"all/{name}-drafter.parquet") for name in ("my", "second"))
    assert drafts(ours) == drafts(theirs) and ours.header.drafter != theirs.header.drafter
    assert (ours.header.target, ours.header.eos) == (theirs.header.target, theirs.header.eos)


def test_drafters_that_are_recorded_and_timed_together_are_ranked_at_their_own_costs(models, run):
    pair = ["--target", models.path(), "--drafter", models.path(noise=0.08), "--drafter", models.path("gpt2")]
    simlab.record(models.path(), pair[3::2], CHATS, out="all", **SHORT)
    sizes = ["--widths", "2/4", "--context", 8, "--long-context", 0, "--batch-sizes", 2, "--topk", 1, "--repeats", 2]
    run("profile", *pair, *sizes, "--out", "machine.toml")
    profile = simlab.load_profile("machine.toml")
    [further] = profile.drafters.values()
    assert (further.drafter, further.method, [*further.batch_draft_ms]) == (str(pair[5]), "draft_model", [2])
    costs = {"draft_ms": 0.5, "draft_context_ms": 0, "backlog_ms": 0}
    stated = profile.model_copy(
        update=costs | {"drafters": {"other": further.model_copy(update=costs | {"draft_ms": 7})}}
    )
    table = simlab.sweep("all", "static:k=2", stated).set_index("trace")
    pass_ms = (table["drafter_ms"] / table["draft_passes"]).to_dict()
    assert pass_ms == pytest.approx({"llama-0.08-0": 0.5, "gpt2-0.0-0": 7})
    assert table["is_best"].tolist() == [False, True]
