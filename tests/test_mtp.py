"""MTP layers and Gemma 4's assistants, against what transformers, llama.cpp and vLLM draft (tests/data/mtp)."""

import json
from functools import cache

import pytest
from conftest import DATA

torch = pytest.importorskip("torch")

from mtp_checkpoints import CONFIGS, DEPTH, FAMILIES, LAYERS, NEW_TOKENS, weights_of, write, write_pair  # noqa: E402

import simlab  # noqa: E402
from simlab.recording.models.heads import open_head  # noqa: E402
from simlab.recording.models.heads.drafting import head_session  # noqa: E402
from simlab.recording.models.heads.mtp import DeepSeekMtp  # noqa: E402

QWENS = [family for family in FAMILIES if family.startswith("qwen")]
NEXTN = f"model.layers.{LAYERS}."


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    return cache(lambda family: [simlab.Model(name, "float32") for name in write_pair(folder, family)])


def expected(family):
    return [json.loads(line) for line in (DATA / "mtp" / f"{family}.jsonl").read_text().splitlines()]


def head_of(target, drafter="mtp", dtype="float32"):
    return open_head(simlab.Model(drafter), simlab.Model(target, dtype)).load()


@torch.inference_mode()
def greedy_logits(session, sequence, starts):
    """Logits [starts, depth, vocabulary] along the greedy drafts from the last `starts` positions."""
    session.read(sequence, starts)
    steps = [session.begin()]
    while len(steps) < DEPTH:
        steps.append(session.grow(steps[-1], steps[-1].logits.argmax(-1)))
    return torch.stack([rows.logits for rows in steps], 1)


def sample_logits(head):
    return greedy_logits(head_session(head), list(range(4, 20)), 12)


def check(logits, proposals):
    assert logits.argmax(-1).tolist() == [proposal["draft"] for proposal in proposals]
    if "confidence" in proposals[0]:
        shares, key, tolerance = logits.softmax(-1), "confidence", 2e-4
    else:  # llama.cpp logs three decimals
        shares, key, tolerance = logits.topk(10).values.softmax(-1), "top10_confidence", 2e-3
    assert torch.allclose(shares.amax(-1), torch.tensor([proposal[key] for proposal in proposals]), atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_references_accept_a_fair_share_and_reject_one(family):
    right = [p["draft"][0] == token for r in expected(family) for p, token in zip(r["proposals"], r["output"][1:])]
    assert len(right) > 50 and 0.3 < sum(right) / len(right) < 0.8


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in QWENS])
def test_drafts_equal_transformers_however_many_positions_advance_together(pair, family):
    target, drafter = pair(family)
    for request, together in zip(expected(family), (7, 99, 1)):
        session, proposals = head_session(open_head(drafter, target)), request["proposals"]
        for done in range(0, len(proposals), together):
            some = proposals[done : done + together]
            check(greedy_logits(session, request["prompt"] + request["output"][: done + len(some)], len(some)), some)


@pytest.mark.parametrize("family", QWENS)
def test_drafts_equal_llamacpps_given_its_extra_first_row(pair, family):
    """llama.cpp begins the head's cache one row earlier than vLLM and simlab do: the first token, with no state."""
    target, drafter = pair(family)
    for request in expected(family):
        session = head_session(open_head(drafter, target))
        states = session.target.take(0, request["prompt"] + request["output"][:-2])
        session.target.take = lambda *_, states=states: torch.nn.functional.pad(states, (0, 0, 1, 0))
        sequence = [0, *request["prompt"], *request["output"][:-1]]
        check(greedy_logits(session, sequence, len(request["proposals"])), request["proposals"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_recording_holds_the_references_drafts(pair, family):
    references = expected(family)
    prompts = [{"prompt_token_ids": request["prompt"]} for request in references]
    same = []
    for request, reference in zip(
        simlab.record(*pair(family), prompts, max_new_tokens=NEW_TOKENS, depth=DEPTH).requests(),
        references,
        strict=True,
    ):
        assert request["output"] == reference["output"]
        for start, theirs in enumerate(reference["proposals"][:-1], 1):
            same.append(request["proposals"][start]["draft"] == theirs["draft"][: NEW_TOKENS - start])
    assert sum(same) > 0.85 * len(same) if family in QWENS else all(same)  # Qwen's lacks llama.cpp's first row


@pytest.mark.parametrize("family", ["qwen", "glm", "deepseek"])
def test_rounds_equal_vllms_given_its_first_row(pair, family, monkeypatch):
    """For DeepSeek and GLM, vLLM zeroes the token's embedding in the first row of the head's cache."""
    stored, forward = json.loads((DATA / "mtp" / "vllm.json").read_text()), DeepSeekMtp.forward

    def zeroed(head, tokens, features, view):
        with head.embed_tokens.register_forward_hook(lambda _, __, rows: rows * (view.positions[..., None] > 0)):
            return forward(head, tokens, features, view)

    monkeypatch.setattr(DeepSeekMtp, "forward", zeroed)
    prompts = [{"prompt_token_ids": prompt} for prompt in stored["prompts"]]
    trace = simlab.record(*pair(f"{family}-vllm"), prompts, max_new_tokens=32, depth=3)
    result = simlab.replay(trace, "static:k=3", engine="vllm")
    for request, theirs in zip(trace.requests(), stored[family], strict=True):
        rounds = result.rounds_of(request["id"]).query("drafted > 0")
        last = min(theirs[-1], rounds["tokens"].iloc[-1])  # vLLM also counts what it accepts past the end.
        assert list(rounds["accepted"]) == [*theirs[:-1], last]


def test_qwen3_next_drafts_as_qwen3_5_does_from_the_same_weights_and_states(tmp_path):
    """vLLM runs the same steps for the two, and Qwen3.5's are checked against llama.cpp above."""
    sessions = [head_session(head_of(write(tmp_path / name, name))) for name in ("qwen-next", "qwen-moe")]
    states = torch.randn(1, 15, 32, generator=torch.Generator().manual_seed(0))
    for session in sessions:
        session.target.take = lambda *_: states
    assert torch.allclose(*(greedy_logits(session, list(range(4, 20)), 12) for session in sessions), atol=1e-4)
    [checked] = simlab.check_device(tmp_path / "qwen-next", "mtp", ["w1 w2 w3"], max_new_tokens=8).pairs
    assert checked.verdict == "same" and checked.accepted


def test_stacked_experts_draft_as_separate_ones(tmp_path):
    stacked = write(tmp_path / "stacked", "qwen-moe", weights_of("qwen-moe", stacked_experts=True))
    apart = write(tmp_path / "apart", "qwen-moe")
    assert torch.allclose(sample_logits(head_of(stacked)), sample_logits(head_of(apart)), atol=1e-4)


def test_fp8_blocks_are_scaled_back(tmp_path):
    weights, name = weights_of("deepseek"), f"{NEXTN}mlp.experts.11.down_proj.weight"
    coded = weights[name].to(torch.float8_e4m3fn)  # 32 by 16, so the last blocks are partial
    scales = torch.tensor([[1.0, 2.0], [4.0, 8.0], [0.5, 0.25]])
    folder = write(tmp_path, "deepseek", weights | {name: coded, f"{name}_scale_inv": scales})
    head = open_head(simlab.Model("mtp"), simlab.Model(folder, "float32"))
    assert head.target.module  # loaded before the config says FP8, which transformers runs only on a GPU
    head.checkpoint.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [12, 10]}
    wanted = [
        [float(coded[row, column]) * scales[row // 12, column // 10] for column in range(16)] for row in range(32)
    ]
    assert torch.equal(head.load().layer.mlp.experts.down_proj[11], torch.tensor(wanted))


@pytest.mark.parametrize("family", ["qwen-moe", "glm", "gemma-edge"])
def test_half_precision_drafts_much_as_float32(tmp_path, family):
    full, half = (head_of(*write_pair(tmp_path, family), dtype) for dtype in ("float32", "bfloat16"))
    assert (sample_logits(full).argmax(-1) == sample_logits(half).argmax(-1))[:, 0].float().mean() > 0.8
    assert all(x.dtype == torch.float32 for name, x in half.state_dict().items() if "correction_bias" in name)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek", {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers is 0"),
        ("glm", {"num_nextn_predict_layers": 3}, "3 MTP layers"),
        ("qwen", {"mtp_num_hidden_layers": 2}, "2 MTP layers"),
        ("qwen", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        ("deepseek", {"model_type": "deepseek_v32"}, r"\(deepseek_v32\) has no MTP layers that simlab knows"),
        ("gemma", {}, r"\(gemma4\) has no MTP layers"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(simlab.SimlabError, match=message):
        head_of(write(tmp_path, family, **changes))


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        (NEXTN, {}, "holds no MTP weights"),
        (f"{NEXTN}mlp.experts.7.up_proj", {}, r"lacks the weights .*experts\.7\.up_proj"),
        (f"{NEXTN}hnorm", {}, "lacks the weights state_norm"),
        ("?", {f"{NEXTN}self_attn.o_proj.qweight": (2, 2)}, r"o_proj\.qweight, of a quantised head"),
        ("?", {f"{NEXTN}eh_proj.weight": (32, 32)}, r"\[32, 32\], where its config calls for \[32, 64\]"),
    ],
)
def test_weights_that_cannot_run_are_named(tmp_path, dropped, added, message):
    weights = {name: values for name, values in weights_of("glm").items() if not name.startswith(dropped)}
    with pytest.raises(simlab.SimlabError, match=message):
        head_of(write(tmp_path, "glm", weights | {name: torch.ones(shape) for name, shape in added.items()}))


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("glm", {}, "the target is of the type glm4_moe"),
        ("gemma", {"backbone_hidden_size": 48}, "hidden size of 48, and the target's is 32"),
        ("gemma-edge", {}, "full_attention layers have a num_key_value_heads of 1, and the target's have 2"),
        ("gemma", {"text_config": CONFIGS["gemma-assistant"]["text_config"] | {"vocab_size": 90}}, "vocabulary size"),
    ],
)
def test_an_assistant_of_another_target_is_refused(pair, tmp_path, target, changes, message):
    with pytest.raises(simlab.SimlabError, match=f"does not fit the target .*{message}"):
        open_head(simlab.Model(write(tmp_path, "gemma-assistant", **changes)), pair(target)[0])
