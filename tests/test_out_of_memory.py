"""Memory that runs out, by injected errors: the work goes on in smaller parts, or ends with one clear message."""

import itertools
import weakref

import pytest

import simlab

torch = pytest.importorskip("torch")
import transformers  # noqa: E402
from tiny_heads import HEADS, PROMPT_IDS, TARGET  # noqa: E402

from simlab.recording.models import caches  # noqa: E402
from simlab.recording.models.heads.base import Head  # noqa: E402

PROMPTS = [{"prompt_token_ids": ids} for ids in PROMPT_IDS]
PROFILE = {"widths": [3], "context": 40, "long_context": 0, "topks": [], "repeats": 2}
ERRORS = [
    torch.OutOfMemoryError("CUDA"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("MPS backend out of memory"),
    RuntimeError("Invalid buffer size: 48.00 GB"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("DefaultCPUAllocator: not enough memory"),
    MemoryError(),
]


def failing(error):
    def fail(*args, **options):
        raise error

    return fail


CURES = dict.fromkeys(("record", "validate", "check-device"), "longest prompts")
CURES |= {"generate": "shorter prompts", "profile": "--context"}


@pytest.mark.parametrize(("command", "error"), list(zip(itertools.cycle(CURES), ERRORS)), ids=repr)
def test_every_command_names_what_would_help(run, write, monkeypatch, command, error):
    monkeypatch.setattr(simlab.Model, "forward", failing(error))
    more = {"record": ["--out", "t.parquet"], "profile": ["--out", "m.toml"]}.get(command, [])
    more += [] if command == "profile" else ["--prompts", write("p.jsonl", PROMPTS), "--max-new-tokens", 4]
    said = run.error(command, "--target", TARGET, "--drafter", TARGET, *more).split("Error")[-1]
    said = " ".join(said.split())
    assert "Memory ran out on cpu" in said and CURES[command] in said and "--dtype bfloat16" in said
    assert "--batch-size" not in said and "--device" not in said


def test_weights_that_do_not_fit_are_named_and_not_tried_again(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(simlab.SimlabError, match="loading the head .* beside") as error:
        patch.setattr(Head, "load_state_dict", failing(ERRORS[0]))
        simlab.record(TARGET, HEADS / "eagle3", PROMPTS, max_new_tokens=4, dtype="bfloat16")
    assert "--dtype" not in str(error.value)
    loads = []
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: loads.append(1) or failing(ERRORS[0])()
    )
    with pytest.raises(simlab.SimlabError, match="does not fit in the memory"):
        simlab.record(TARGET, None, PROMPTS, max_new_tokens=4)
    assert loads == [1]


def test_another_error_is_not_taken_for_it(monkeypatch):
    monkeypatch.setattr(simlab.Model, "forward", failing(RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        simlab.record(TARGET, None, PROMPTS, max_new_tokens=4)


@pytest.mark.parametrize(
    ("drafter", "options", "most_rows"),
    [
        (None, {}, 2),
        (HEADS / "eagle3", {}, 8),
        (HEADS / "eagle3", {"temperature": 1.0}, 8),
        (HEADS / "eagle3", {"trees": ["topk=4,steps=2"]}, 24),
        (HEADS / "dflash", {"temperature": 1.0}, 24),
        (TARGET, {"trees": ["topk=4,steps=2"]}, 24),
    ],
)
def test_a_recording_goes_on_in_smaller_passes_and_gives_the_same_trace(monkeypatch, drafter, options, most_rows):
    def record():
        trace = simlab.record(TARGET, drafter, PROMPTS[: 1 if drafter else 4], max_new_tokens=20, depth=3, **options)
        parts = [part for request in trace.requests() for part in (request, *request.get("proposals", ()))]
        return [[part.get(key) for key in ("output", "draft", "trees")] for part in parts]

    def limited(score):
        def run(*args, **named):
            result = score(*args, **named)
            if getattr(result, "logits", result)[..., 0].numel() > most_rows:
                raise torch.OutOfMemoryError("CUDA")
            return result

        return run

    expected = record()
    monkeypatch.setattr(Head, "logits", limited(Head.logits))
    monkeypatch.setattr(simlab.Model, "forward", limited(simlab.Model.forward))
    with pytest.warns(simlab.SimlabWarning, match="goes on at --batch-size"):
        assert record() == expected


def test_a_profile_holds_the_caches_of_one_batch_size_at_a_time(monkeypatch):
    layers, held, update = weakref.WeakSet(), [], caches._BufferedLayer.update

    def counting(layer, *args, **options):
        layers.add(layer)
        result = update(layer, *args, **options)
        held.append(sum(len(one.keys) for one in layers if one.keys.shape[2] >= PROFILE["context"]))
        return result

    monkeypatch.setattr(caches._BufferedLayer, "update", counting)
    model = simlab.Model(TARGET)
    assert set(simlab.measure_profile(model, **PROFILE).batch) == {4, 16}
    assert max(held) == 16 * model.config.num_hidden_layers


def test_a_batch_that_does_not_fit_is_left_out_of_the_profile(monkeypatch):
    forward = simlab.Model.forward
    monkeypatch.setattr(
        simlab.Model,
        "forward",
        lambda model, ids, *args, **named: (failing(ERRORS[0]) if len(ids) > 4 else forward)(
            model, ids, *args, **named
        ),
    )
    with pytest.warns(simlab.SimlabWarning, match="Batches of 16 or more are not measured"):
        assert set(simlab.measure_profile(TARGET, TARGET, batch_sizes=[4, 16, 64], **PROFILE).batch) == {4}
