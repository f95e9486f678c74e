"""`simlab check-device`, which also takes every kind of drafter over the stand-in devices."""

import pytest
from click.testing import CliRunner

import simlab
from simlab.cli import cli

torch = pytest.importorskip("torch")
from stand_in import StandIn  # noqa: E402

from simlab.recording.drafters import draft_model  # noqa: E402
from simlab.recording.live import decoder, device_check  # noqa: E402
from simlab.recording.live.miniatures import MINIATURES  # noqa: E402
from simlab.recording.models.heads import FAMILIES, open_head  # noqa: E402

MAC_HEADS = ["EAGLE-3, sampled", "DSpark"]


@pytest.fixture
def only(monkeypatch):
    return lambda *names: monkeypatch.setattr(device_check, "MINIATURES", {name: MINIATURES[name] for name in names})


def test_every_family_of_head_has_a_miniature(tmp_path):
    pairs = [one.write(tmp_path / name) for name, one in MINIATURES.items() if one.head_names is not None]
    assert {type(open_head(simlab.Model(drafter), simlab.Model(target))) for target, drafter in pairs} == set(FAMILIES)


@pytest.mark.parametrize("name", [name for name, one in MINIATURES.items() if one.head_names is None] + MAC_HEADS)
def test_each_miniature_passes_on_a_mac(name, only, monkeypatch):
    """A Mac has all of a GPU's rules, and no float64. test_devices.py takes the other heads over GPUs."""
    only(name)
    with StandIn("mps", [10**9]).installed(monkeypatch) as mac:
        result = simlab.check_device(dtype="float32", max_new_tokens=12)
    [pair] = result.pairs
    assert (pair.verdict, pair.detail, result.device) == ("same", "", "mps") and mac.waited_for
    assert 0 < pair.accepted < 3 * pair.rounds, "it has to meet both accepted and rejected tokens"


@pytest.mark.parametrize("name", MINIATURES)
def test_each_miniature_passes_in_half_precision(name, only):
    only(name)
    result = simlab.check_device(dtype="bfloat16", max_new_tokens=12)
    assert result.passed and 0 < result.pairs[0].accepted < 3 * result.pairs[0].rounds, result.pairs


def test_a_gpu_is_checked_at_16_bits_too_and_torch_is_left_as_it_was(only, monkeypatch):
    """The stand-in fails any attention that could reach cuDNN."""
    only("draft model")
    with StandIn("cuda", [10**9]).installed(monkeypatch):
        result = simlab.check_device(max_new_tokens=4)
    assert [pair.name for pair in result.pairs] == ["draft model (float32)", "draft model (bfloat16)"]
    assert result.passed and torch.backends.cuda.cudnn_sdp_enabled(), result.pairs


def test_the_command_gives_a_verdict(run, only, models):
    only("draft model", "DFlash")
    assert run("check-device").stdout.endswith(
        "PASSED on cpu in float32: recordings match live decoding, round for round.\n"
    )
    own = run.json(
        "check-device", "--target", models.path(), "--drafter", models.path("llama", 0.08), "--max-new-tokens", 9
    )
    assert own["passed"] and [pair["verdict"] for pair in own["pairs"]] == ["same"]
    assert "give both --target and --drafter" in run.error("check-device", "--target", models.path())
    assert "not available here" in run.error("check-device", "--device", "cuda:7")


@pytest.mark.parametrize("stacked", [False, True])
def test_a_drafter_with_no_model_is_checked_under_what_it_can_run(models, stacked):
    target, model = models.pair()
    drafter = simlab.Stack("lookup:ngram=2", model) if stacked else "lookup:ngram=2"
    [pair] = simlab.check_device(target, drafter, ["w1 w2 w3 w1 w2"], max_new_tokens=12).pairs
    assert pair.verdict == "same" and pair.rounds


def test_a_recording_with_wrong_branches_is_caught(only, monkeypatch):
    only("draft model")
    extend = draft_model._extend

    def shifted(branches, scores, *others):
        extend(branches, scores._replace(logits=scores.logits.roll(1, -1)), *others)

    monkeypatch.setattr(draft_model, "_extend", shifted)
    result = CliRunner().invoke(cli, ["check-device"])
    assert result.exit_code == 1 and "drafts other tokens" in result.stdout and "FAILED on cpu" in result.stdout


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_live_token_is_no_near_tie(only, monkeypatch, dtype):
    only("draft model")
    verify = decoder.Decoder._verify
    monkeypatch.setattr(decoder.Decoder, "_verify", lambda *arguments: verify(*arguments).roll(1, -1))
    [pair] = simlab.check_device(dtype=dtype, max_new_tokens=6).pairs
    assert pair.verdict == "differs" and "at token 0, which is no near tie" in pair.detail


def test_a_flipped_tie_is_rounding(models, monkeypatch):
    target, drafter = simlab.Model(models.path()), simlab.Model(models.path("llama", 0.08))
    weights, verify = target.module.lm_head.weight, decoder.Decoder._verify
    weights[14:] = weights[4:14]  # each word has a twin
    monkeypatch.setattr(decoder.Decoder, "_verify", lambda *arguments: verify(*arguments) + 1e-5 * torch.arange(24))
    result = simlab.check_device(target, drafter, ["w1 w2 w3"], max_new_tokens=8)
    assert [pair.verdict for pair in result.pairs] == ["close"] and "up to rounding" in result.conclusion


def test_an_error_in_one_pair_leaves_the_others_checked(only, monkeypatch):
    def fail(*arguments):
        raise NotImplementedError("no such kernel")

    only("draft model", "masked model")
    monkeypatch.setattr(draft_model, "_extend", fail)
    result = simlab.check_device(max_new_tokens=8)
    assert [pair.verdict for pair in result.pairs] == ["fails", "same"] and "no such kernel" in result.pairs[0].detail
