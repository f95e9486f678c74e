"""Fast-dLLM and masked drafters: their recordings against whole passes and counts by hand, and against live runs."""

import numpy as np
import pytest
from conftest import A6000, counts_of, rounds_of
from live_checks import PROFILE, TOKENS, both_ways

import simlab

torch = pytest.importorskip("torch")
from tiny_models import PROMPTS  # noqa: E402


def test_several_unmask_thresholds_share_one_run_of_the_target(models, tmp_path):
    target, drafter = models.block_pair("fast-dllm")
    passes, options = [], {"block_size": 8, "sub_block_size": 4, "max_new_tokens": 12, "depth": 5}
    with target.module.register_forward_pre_hook(lambda *_: passes.append(1)):
        single = simlab.record(target, drafter, PROMPTS, unmask_threshold=1.0, **options)
        once = len(passes)
        eager, slow = simlab.record_thresholds(
            target, drafter, PROMPTS, unmask_thresholds=[0.0, 1.0], out=tmp_path / "t.parquet", **options
        )
    assert len(passes) == 2 * once and list(slow.requests()) == list(single.requests())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t-unmask0.parquet", "t-unmask1.parquet"]
    assert np.less(*(simlab.replay(trace, "static:k=5", A6000).summary["passes_per_round"] for trace in (eager, slow)))


def test_a_thresholds_trace_takes_no_name_that_a_file_of_the_users_has(models, write, tmp_path):
    mine, pair = write("t-unmask1.parquet", "my work"), models.block_pair("fast-dllm")
    with pytest.raises(simlab.SimlabError, match="t-unmask1.parquet, but another file has that name"):
        simlab.record_thresholds(*pair, PROMPTS, unmask_thresholds=[0.0, 1.0], out=tmp_path / "t.parquet")
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "my work"


def test_fast_dllm_passes_as_derived_by_hand(models):
    """All confident, cold cache, 10 tokens: a prefix of 40 takes 3 passes, and one of 60 takes 4."""
    prompts = [{"prompt": [5] * size} for size in (40, 60)]
    trace = simlab.record(*models.block_pair("fast-dllm"), prompts, max_new_tokens=12, depth=10, unmask_threshold=0.0)
    rounds = simlab.replay(trace, "static:k=10", A6000).rounds
    assert rounds[rounds["start"] == 0][["drafted", "passes"]].to_numpy().tolist() == [[10, 3], [10, 4]]


def test_fast_dllm_equals_whole_passes_under_the_block_mask(models):
    target, drafter = models.block_pair("fast-dllm")
    trace = simlab.record(
        target, drafter, PROMPTS, max_new_tokens=14, depth=9, block_size=4, sub_block_size=2, unmask_threshold=0.7
    )

    def shifted(tokens):
        blocks = torch.arange(len(tokens)) // 4
        with torch.no_grad():
            logits = drafter.module(
                torch.tensor([tokens]), attention_mask=(blocks[:, None] >= blocks)[None, None]
            ).logits[0]
        return torch.cat([logits[:1], logits]).softmax(-1)

    for request in trace.requests():
        for start, proposal in enumerate(request["proposals"]):
            tokens = request["prompt"] + request["output"][:start]
            first, confidence = len(tokens), {}
            while len(tokens) < first + len(proposal["draft"]):
                if len(tokens) % 4 == 0:
                    confidence[len(tokens)], token = shifted(tokens)[-1].max(0)
                    tokens.append(int(token))
                masked = list(range(len(tokens), len(tokens) + -len(tokens) % 4))
                tokens += [3] * len(masked)
                while masked:
                    best, choice = shifted(tokens).max(-1)
                    now = [at for at in masked if at // 2 == masked[0] // 2]
                    for at in [at for at in now if best[at] > 0.7] or [max(now, key=best.__getitem__)]:
                        tokens[at], confidence[at] = int(choice[at]), best[at]
                        masked.remove(at)
            places = range(first, first + len(proposal["draft"]))
            assert proposal["draft"] == [tokens[at] for at in places]
            assert proposal["confidence"] == pytest.approx([float(confidence[at]) for at in places], abs=1e-3)


@pytest.mark.parametrize(("back_end", "cache_reuse"), [("fast-dllm", True), ("fast-dllm", False), ("masked", True)])
def test_block_drafters(models, back_end, cache_reuse):
    pair = simlab.Pair(
        *models.block_pair(back_end), block_size=8, sub_block_size=4, unmask_threshold=0.6, cache_reuse=cache_reuse
    )
    trace = pair.record(PROMPTS, TOKENS, TOKENS)
    static = both_ways(pair, trace, "static:k=6")
    assert any((prompt + item.start) % 8 + item.accepted > 8 for prompt, item in static), (
        "none crossed a block boundary"
    )
    fired = False
    for threshold in (0.5, 0.7, 0.9):
        plain, reused = (
            both_ways(pair, trace, f"failfast:threshold={threshold},step=3,max=15,reuse={on}") for on in (0, 1)
        )
        fired |= plain != reused
    assert fired
    for spec in ("confidence:threshold=0.6", "llamacpp:p_min=0.6,min=2", "oracle:max=12"):
        both_ways(pair, trace, spec)
    table = simlab.sweep(
        trace, ["oracle:max=12", "static:k=1..12", "confidence:max=12"], PROFILE, cache_reuse=cache_reuse
    )
    assert table["speedup"].idxmax() == 0


def test_real_roberta_drafts_for_gpt2():
    pair = simlab.Pair("openai-community/gpt2", "FacebookAI/roberta-base", block_size=8, sub_block_size=4)
    trace = pair.record(["Monday, Tuesday, Wednesday,"], 8, 4)
    run = pair.decode("1", next(trace.requests())["prompt"], simlab.parse_policy("static:k=4"), 8)
    result = simlab.replay(trace, "static:k=4", A6000)
    assert counts_of(run.rounds) == rounds_of(result) and result.summary["accepted"] > 0
