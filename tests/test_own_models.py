"""Models and heads in memory, the user's functions on a drafter's passes, and a smaller draft vocabulary."""

import copy
import math
import random

import pytest
from conftest import FLAT
from live_checks import TOKENS, both_ways

import simlab

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from stand_in import StandIn  # noqa: E402
from tiny_heads import HEADS, TARGET, stored  # noqa: E402
from tiny_models import PROMPTS  # noqa: E402

SHORT = {"max_new_tokens": 12, "depth": 4}
QUICK_PROFILE = {"widths": [2, 5], "context": 8, "long_context": 0, "batch_sizes": [], "topks": [], "repeats": 2}
HEAD_PROMPTS = simlab.read_prompts(HEADS / "prompts.jsonl", limit=2)


def loaded(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def steady(hidden, logits):
    return {"steady": hidden[:, :1].sigmoid(), "pair": hidden[:, 1:3], "margin": -logits.topk(2).values.diff()[:, 0]}


class Steady(simlab.Policy):
    max = 4

    def stop(self, draft):
        return draft.steady < 0.4 or draft.pair[1] > 1 or draft.margin < 0.2


def keeping(ids):
    def cut(logits):
        logits[:, [index for index in range(logits.shape[1]) if index not in ids]] = -math.inf
        return logits

    return cut


def test_models_in_memory_give_their_checkpoints_trace_and_are_left_as_they_were(models):
    paths = models.path("gpt2"), models.path("gpt2", 0.08)
    target, drafter = (loaded(path).train() for path in paths)  # GPT-2's dropout would change every logit.
    drafter.config._name_or_path = ""  # It then takes the target's tokenizer.
    trace = simlab.record(target, drafter, PROMPTS, **SHORT)
    assert list(trace.requests()) == list(simlab.record(*paths, PROMPTS, **SHORT).requests())
    size = f"({4 * target.num_parameters() / 1000:.4g} kB in memory)"
    assert (trace.header.target, trace.header.drafter) == (f"gpt2-0.0-0 {size}", f"GPT2LMHeadModel {size}")
    assert all(part.training for part in drafter.modules()) and all(part.requires_grad for part in drafter.parameters())
    [run] = simlab.generate(target, drafter, PROMPTS[:1], max_new_tokens=12)
    assert run.tokens == next(trace.requests())["output"]
    with pytest.raises(simlab.SimlabError, match="tokenizer=tokenizer"):
        simlab.record(drafter, None, PROMPTS)
    with pytest.raises(simlab.SimlabError, match="no `config`"):
        simlab.record(target, torch.nn.Linear(2, 2), PROMPTS)


def test_a_copy_that_skips_layers_drafts_what_it_computes(models):
    target = loaded(models.path())
    skipping = copy.deepcopy(target)
    del skipping.model.layers[0]  # The layer that is left keeps its index in the cache.
    pair = simlab.Pair(target, skipping)
    trace = pair.record(PROMPTS, TOKENS, 4)
    for one in trace.requests():
        logits = skipping(torch.tensor([one["prompt"] + one["output"][:-1]]), use_cache=False).logits[0]
        assert one["draft"] == logits[len(one["prompt"]) - 1 :].argmax(-1).tolist()
        for at, branch in one["branches"].items():
            ids = [*one["prompt"], *one["output"][: int(at)], one["draft"][int(at)], *branch["draft"]]
            guesses = skipping(torch.tensor([ids]), use_cache=False).logits[0, :-1].argmax(-1).tolist()
            assert guesses[len(guesses) - len(branch["draft"]) :] == branch["draft"]
    both_ways(pair, trace, "static:k=4")


def test_a_changed_copy_of_the_target_does_not_stand_in_for_its_probabilities(models):
    outputs = simlab.record(models.path(), None, PROMPTS, temperature=1.0, max_new_tokens=12)
    changed = loaded(models.path())
    changed.load_state_dict(loaded(models.path(noise=0.08)).state_dict())
    ours, theirs = (simlab.record(target, changed, completions=outputs, depth=1) for target in (None, models.path()))
    assert list(ours.requests()) == list(theirs.requests()) and simlab.trace_info(ours)["agreement"] < 0.95


def test_copies_in_memory_keep_their_own_costs_in_any_order(models):
    target, whole, skipping = (loaded(models.path()) for _ in range(3))
    del skipping.model.layers[0]
    traces = simlab.record(target, [whole, skipping], PROMPTS[:1], **SHORT)
    assert simlab.record(target, skipping, PROMPTS[:1], **SHORT).header.drafter == traces[1].header.drafter
    profile = simlab.measure_profile(target, [skipping, whole], **QUICK_PROFILE)
    [further] = profile.drafters.values()
    assert [further.drafter, profile.drafter] == [trace.header.drafter for trace in traces]
    assert profile.drafter != further.drafter
    # The config of the copy that skips a layer still counts that layer.
    assert (further.draft_shape, profile.draft_shape) == (profile.target_shape, None)
    twins = [simlab.Model(models.path(), dtype) for dtype in ("float32", "bfloat16")]
    with pytest.raises(simlab.SimlabError, match="differ in dtype or device.*label="):
        simlab.measure_profile(target, twins)


def test_validation_takes_the_drafters_own_cost_from_a_profile_of_several(models):
    target, drafter = models.pair()
    own = simlab.Profile(target_ms=10, draft_ms=1, drafter=drafter.name)
    both = simlab.Profile(target_ms=10, draft_ms=5, drafter="other", drafters={"own": {"draft_ms": 1.0, "drafter": drafter.name}})  # fmt: skip
    ours, theirs = (
        simlab.validate(target, drafter, PROMPTS[:1], "static:k=2", profile, max_new_tokens=6, repeats=1)
        for profile in (own, both)
    )
    assert ours[["predicted_speedup", "flat_speedup"]].equals(theirs[["predicted_speedup", "flat_speedup"]])


def test_no_engine_is_told_to_load_a_drafter_that_has_no_files(models):
    (target, drafter), options = models.pair(), {"prompts": PROMPTS[:2], "keep_top": 24, **SHORT}
    whole = simlab.record(target, drafter, **options)
    assert drafter.name in simlab.recommend(whole, None, "vllm", **FLAT).settings
    for trace in (
        simlab.record(target, loaded(drafter.name), **options),
        simlab.record(target, drafter, draft_logits=keeping(range(22)), **options),
        simlab.cut_vocabulary(whole, 22),
    ):
        unsaved, saved = (simlab.recommend(trace, None, "vllm", drafter_model=name, **FLAT) for name in (None, "mine"))
        assert '"DRAFTER"' in unsaved.settings and "drafter-unsaved" in {note.code for note in unsaved.notes}
        assert '"mine"' in saved.settings and "drafter-unsaved" not in {note.code for note in saved.notes}


def test_a_training_loop_scores_each_checkpoint_with_no_timings(models, tmp_path):
    outputs = simlab.record(models.path(), None, PROMPTS, max_new_tokens=12)
    student, scores = loaded(models.path(noise=1.0)).train(), []
    optimiser = torch.optim.Adam(student.parameters(), 0.02)
    for _ in range(2):
        trace = simlab.record(None, student, completions=outputs, depth=1, out=tmp_path / "t.parquet")
        scores.append(simlab.trace_info(trace) | simlab.replay(trace, "static:k=1").summary)
        for one in [*outputs.requests()] * 10:
            ids = torch.tensor([one["prompt"] + one["output"]])
            student(ids, labels=ids).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    assert scores[0]["agreement"] < 0.5 < 0.8 < scores[1]["agreement"]
    priced, counted = (simlab.replay(trace, "static:k=1", **times) for times in (FLAT, {}))
    assert (
        counted.summary.items() < priced.summary.items()
        and scores[0]["tokens_per_round"] < scores[1]["tokens_per_round"]
    )
    with pytest.raises(simlab.SimlabError, match="needs times"):
        counted.speedup  # noqa: B018
    with pytest.raises(simlab.SimlabError, match="asks for costs"):
        simlab.replay(trace, "cost-aware:max=1")
    assert all(one["agreement"] == one["target_in_top"]["1"] <= one["target_in_top"]["3"] for one in scores)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_head_in_a_gpus_memory_gives_its_checkpoints_trace(name, monkeypatch):
    class Trained(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.config, self.weights = stored(name)
            self.some = torch.nn.Parameter(torch.zeros(1))

        def state_dict(self):
            return {key: weights.to(self.some.device) for key, weights in self.weights.items()}

    target, options = loaded(TARGET), {"prompts": HEAD_PROMPTS[:1], "signals": steady, "keep_top": 2, **SHORT}
    with StandIn("cuda", [10**9]).installed(monkeypatch):
        head = Trained()
        head.some = torch.nn.Parameter(head.some.to("cuda"))
        ours, theirs = (simlab.record(TARGET, one, **options) for one in (head, HEADS / name))
    assert list(ours.requests()) == list(theirs.requests()) and ours.header.method == name
    on_cpu = simlab.record(target, Trained(), **options)
    drafts = [[one["draft"] for one in next(trace.requests())["proposals"]] for trace in (ours, on_cpu)]
    assert drafts[0] == drafts[1] and ours.header.get("drafter_device").startswith("cuda")


@pytest.mark.parametrize("kind", ["llama", "bloom", "mamba"])
def test_signals_ranks_and_top_ids_are_those_of_a_plain_pass(models, kind):
    target, drafter = models.pair(kind)
    trace = simlab.record(target, drafter, PROMPTS[:3], signals=steady, keep_top=3, **SHORT)
    assert {"steady": 0, "pair": 2, "margin": 0}.items() <= trace.header.signals.items()
    assert "target_rank" not in trace.header.signals  # No policy may see the future.

    def plain(ids, count):
        result = drafter.module(torch.tensor([ids]), output_hidden_states=True, use_cache=False)
        return result.hidden_states[-1][0, -count:], result.logits[0, -count:]

    for one in trace.requests():
        hidden, logits = plain(one["prompt"] + one["output"][:-1], len(one["output"]))
        order = logits.argsort(-1, descending=True).tolist()
        assert one["target_rank"] == [ids.index(token) for ids, token in zip(order, one["output"])]
        assert one["top_ids"] == [ids[:3] for ids in order]
        assert torch.allclose(torch.tensor(one["pair"]), hidden[:, 1:3], atol=1e-3)
        for at, branch in one["branches"].items():
            if branch["draft"]:
                ids = [*one["prompt"], *one["output"][: int(at)], one["draft"][int(at)], *branch["draft"][:-1]]
                expected = steady(*plain(ids, len(branch["draft"])))
                assert all(torch.allclose(torch.tensor(branch[key]), rows.squeeze(1) if key == "steady" else rows, atol=1e-3) for key, rows in expected.items())  # fmt: skip


@pytest.mark.parametrize("name", ["draft model", "eagle3", "dflash"])
def test_the_same_functions_run_in_a_recording_and_live(models, name):
    paths, prompts = (models.pair(), PROMPTS[:3]) if name == "draft model" else ((TARGET, HEADS / name), HEAD_PROMPTS)
    pair = simlab.Pair(*paths, signals=steady, draft_logits=keeping({n for n in range(96) if n % 5}))
    trace = pair.record(prompts, TOKENS, 8, trees=[] if name == "dflash" else ["topk=2,steps=2"])
    assert trace.header.drafter.endswith(" with cut")
    rounds = [item for _, item in both_ways(pair, trace, Steady())]
    assert len({len(item.draft) for item in rounds}) > 2
    if name != "dflash":
        request = next(trace.requests())
        tree = simlab.parse_policy("tree:topk=2,steps=2,nodes=4")
        live = pair.decode(request["id"], request["prompt"], tree, TOKENS).rounds
        replayed = simlab.replay(trace, tree, **FLAT).rounds_of(request["id"])
        assert [item.accepted for item in live] == replayed["accepted"].tolist()
        rounds += live
    assert all(token % 5 for item in rounds for token in item.draft)


def test_a_function_of_signals_has_its_cost_in_the_profile(models, monkeypatch):
    from simlab.recording.live import profiler

    clock = [0.0]

    def tick():
        clock[0] += 0.001
        return clock[0]

    def slow(hidden, logits):
        clock[0] += 0.004
        return steady(hidden, logits)

    def slower(logits):
        clock[0] += 0.007
        return logits

    monkeypatch.setattr(profiler, "time", type("Clock", (), {"perf_counter": staticmethod(tick)}))
    plain = simlab.measure_profile(*models.pair(), **QUICK_PROFILE)
    timed = simlab.measure_profile(*models.pair(), signals=slow, draft_logits=slower, **QUICK_PROFILE)
    assert plain.own_signal_ms is None and timed.own_signal_ms == pytest.approx(5)
    assert timed.draft_ms - plain.draft_ms == pytest.approx(8)

    trace = simlab.record(*models.pair(), PROMPTS, signals=steady, **SHORT)
    free = simlab.Profile(target_ms=10, draft_ms=1, verify_ms={8: 10}, own_signal_ms=0)
    costly, untimed = (free.model_copy(update={"own_signal_ms": ms}) for ms in (0.5, None))
    ours, theirs, unknown = (simlab.replay(trace, Steady(), profile) for profile in (free, costly, untimed))
    assert theirs.summary["total_ms"] - ours.summary["total_ms"] == pytest.approx(0.5 * ours.summary["draft_passes"])
    assert unknown.summary["speedup_low"] < theirs.speedup and "your function of signals" in " ".join(unknown.notes)
    assert (
        simlab.replay(trace, "confidence:max=4", costly).speedup
        == simlab.replay(trace, "confidence:max=4", free).speedup
    )


def test_the_hint_for_a_missing_signal_can_be_followed(models, run, write):
    write("mine.py", "import simlab\n\ndef own(hidden):\n    return {'calm': hidden[:, 0]}\n\nclass Calm(simlab.Policy):\n    max = 4\n\n    def stop(self, draft):\n        return draft.calm < 0\n")  # fmt: skip
    write("prompts.txt", "\n".join(PROMPTS[:2]))
    pair = ["--target", models.path(), "--drafter", models.path(noise=0.08), "--prompts", "prompts.txt"]
    live = ["generate", *pair, "--max-new-tokens", 10, "--policy", "mine.py:Calm"]
    assert "--signals FILE.py:NAME" in run.error(*live)
    assert "has no function 'owl'" in run.error(*live, "--signals", "mine.py:owl")
    results = run.json(*live, "--signals", "mine.py:own")["results"]
    run("record", *pair, "--max-new-tokens", 10, "--signals", "mine.py:own", "--out", "t.parquet")
    replayed = run.json("replay", "t.parquet", "--policy", "mine.py:Calm", "--draft-ms", 1, "--target-ms", 9)
    assert replayed["drafted"] == sum(item["drafted"] for result in results for item in result["log"])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"signals": lambda hidden: hidden}, "must return named tensors"),
        ({"signals": lambda hidden: {"x": hidden.sum()}}, "must return named tensors"),
        ({"signals": lambda hidden: {"accepted": hidden[:, 0]}}, "cannot name a signal"),
        ({"signals": lambda hidden: {"x": hidden.repeat(1, 200)}}, "limit of 4,096"),
        ({"signals": lambda hidden: {"x": hidden[:, 0] / 0}}, "not finite"),
        ({"signals": lambda hidden: {"x": torch.nn.Dropout(0.5)(hidden)}}, "is random"),
        ({"signals": lambda hidden: {"x": hidden[:, 0] - hidden[:, 0].mean()}}, "depends on the other rows"),
        ({"signals": lambda hidden: 1 / 0}, "test_own_models.py, line .*ZeroDivisionError"),
        ({"draft_logits": lambda logits: logits[:, :3]}, "the shape that it gets"),
        ({"draft_logits": keeping(())}, "leave no token"),
        ({"draft_logits": "mine"}, "FILE.py:NAME"),
    ],
)
def test_a_wrong_function_gets_a_message(models, functions, message):
    with pytest.raises(simlab.SimlabError, match=message):
        simlab.record(*models.pair(), PROMPTS[:1], **SHORT, **functions)


@pytest.mark.parametrize("seed", range(4))
def test_a_smaller_vocabulary_has_the_rounds_of_a_real_recording(models, seed):
    ids = set(random.Random(seed).sample(range(24), 6 + 4 * seed))
    whole = simlab.record(*models.pair(), PROMPTS, keep_top=24, **SHORT)
    real = simlab.record(*models.pair(), PROMPTS, draft_logits=keeping(ids), **SHORT)
    what_if = simlab.cut_vocabulary(whole, ids)
    assert [one["draft"] for one in what_if.requests()] == [one["draft"] for one in real.requests()]
    ours, theirs = (simlab.replay(trace, "static:k=4", **FLAT).summary for trace in (what_if, real))
    assert ours["rounds"] == theirs["rounds"] and ours["speedup_low"] <= theirs["speedup"] <= ours["speedup_high"]
    with pytest.raises(simlab.Unanswerable, match="Record it for real"):
        simlab.replay(what_if, "confidence", **FLAT)


def test_a_vocabulary_may_be_an_array_a_mask_or_a_file_but_no_table(models, write):
    whole, ids = simlab.record(*models.pair(), PROMPTS[:2], keep_top=24, **SHORT), torch.arange(24)
    forms = (14, ids.numpy()[14], ids[:14], ids < 14, ids.numpy() < 14, (ids < 14).int())
    texts = [
        "\ufeffTop 14 ids\r\n\r\ntoken_id\r\n" + "\r\n".join(map(str, range(14))),
        str([*range(14)]),
        "1\n" * 14 + "0",
    ]
    forms += tuple(write(f"{number}.txt", text) for number, text in enumerate(texts))
    first, *others = (list(simlab.cut_vocabulary(whole, form).requests()) for form in forms)
    assert others == [first] * 8
    for table in ("id,count\n4,900\n7,20\n5,11\n", "7\n1,024\n5\n"):
        with pytest.raises(simlab.SimlabError, match="several columns, or marks between thousands"):
            simlab.cut_vocabulary(whole, write("table.csv", table))


def test_a_heads_smaller_vocabulary_is_right_or_says_what_it_guessed(run, write, monkeypatch):
    monkeypatch.setattr("simlab.traces.vocabulary._MOST_GUESSED", 1)
    options, ids = {"max_new_tokens": 30, "depth": 4}, [n for n in range(96) if n % 4]
    simlab.record(TARGET, HEADS / "eagle3", HEAD_PROMPTS, keep_top=16, out="whole.parquet", **options)
    real = simlab.record(TARGET, HEADS / "eagle3", HEAD_PROMPTS, draft_logits=keeping(ids), **options)
    run("select", "whole.parquet", "--vocabulary", write("ids.json", str(ids)), "--out", "cut.parquet")
    what_if = simlab.load_trace("cut.parquet")
    for ours, theirs in zip(what_if.requests(), real.requests()):
        assert [one["draft"][:1] for one in ours["proposals"]] == [one["draft"][:1] for one in theirs["proposals"]]
    ours, theirs = (simlab.replay(trace, "static:k=4", **FLAT).summary for trace in (what_if, real))
    guessed = what_if.header.get("guessed_drafts", 0)
    assert abs(ours["rounds"] - theirs["rounds"]) <= guessed and (ours["fidelity"] == "estimated") == bool(guessed)


def test_a_vocabulary_that_the_trace_cannot_answer_is_refused(models):
    with pytest.raises(simlab.SimlabError, match="higher --keep-top"):
        simlab.cut_vocabulary(simlab.record(models.path(), models.path(noise=1.0), PROMPTS, **SHORT), 12)
    with pytest.raises(simlab.SimlabError, match="--draft-sampling greedy"):
        simlab.cut_vocabulary(simlab.record(*models.pair(), PROMPTS[:1], temperature=1.0, **SHORT), 12)
