"""The lines that only a GPU or a Mac reaches, run on stand-in devices."""

import time
import tomllib
import warnings
from collections import Counter
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import A6000, ROOT, counts_of, rounds_of
from packaging.requirements import Requirement

import simlab

torch = pytest.importorskip("torch")
from stand_in import StandIn  # noqa: E402
from tiny_models import PROMPTS  # noqa: E402

from simlab.recording.live.miniatures import MINIATURES  # noqa: E402
from simlab.recording.live.profiler import measure_pair  # noqa: E402

AMPLE = 10**9
# The devices' kind and free memory, and the --device that is asked for.
MACHINES = {
    "second of two GPUs": ("cuda", [AMPLE, AMPLE], "cuda:1"),
    "Mac": ("mps", [AMPLE], "auto"),
}
_BLOCKS = {"block_size": 4, "sub_block_size": 2}
HEADS = [name for name, one in MINIATURES.items() if one.head_names is not None and "sampled" not in name]
# The kind of tiny model, and the options of its pair.
CASES = {
    "sampled": ("llama", {"temperature": 1.0, "top_p": 0.9, "top_k": 8, "keep_top": 2}),
    "two threads": ("llama", {"schedule": "async", "policy": "static:k=2"}),
    **{kind: (kind, {}) for kind in ("llama", "gpt_oss", "qwen3_5_text", "minimax")},
    **{kind: (kind, _BLOCKS) for kind in ("masked", "fast-dllm")},
    **{name: (name, {}) for name in HEADS},
    "sampled head": ("EAGLE-3", {"temperature": 1.0}),
}
# Where the embeddings, the first layer and the rest go.
PLACEMENTS = {"two GPUs": (0, 0, 1), "offloaded": ("cpu", 0, "cpu")}
SHORT = {"max_new_tokens": 6, "depth": 3}
QUICK_PROFILE = {"widths": [3], "context": 8, "long_context": 12, "batch_sizes": [2], "topks": [2], "repeats": 2}


@pytest.fixture
def machine(monkeypatch):
    return lambda kind, free_bytes: StandIn(kind, free_bytes).installed(monkeypatch)


@pytest.fixture
def spread(monkeypatch):
    """Decides where accelerate puts the parts of a model that is loaded with --device cuda."""

    def install(placement):
        embeddings, first, rest = PLACEMENTS[placement]

        def device_map(model, *args, **options):
            stack = next(name for name, part in model.named_modules() if isinstance(part, torch.nn.ModuleList))
            names = (name.split(".") for name in [*model.state_dict(), *dict(model.named_buffers())])
            depth = stack.count(".") + 2
            parts = {".".join(name[: depth if ".".join(name).startswith(stack) else -1]) for name in names}
            tied = model.config.tie_word_embeddings
            return {
                part: first
                if part == f"{stack}.0"
                else embeddings
                if "embed" in part or (tied and stack not in part)
                else rest
                for part in sorted(parts)
            }

        monkeypatch.setattr("transformers.modeling_utils._get_device_map", device_map)

    return install


def test_the_stand_in_keeps_a_gpus_rules(machine):
    with machine("cuda", [AMPLE, AMPLE]) as gpus:
        host, first = torch.ones(2), torch.ones(2, device="cuda")
        second = first.to(1)
        assert [str(x.device) for x in (host, first[:1] * 2, second[torch.tensor([0])])] == ["cpu", "cuda:0", "cuda:1"]
        for mistake in (
            lambda: host + first,
            lambda: torch.cat([first, second]),
            lambda: host[first.long()],
            first.numpy,
        ):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        assert (first * torch.tensor(3)).cpu().numpy().tolist() == [3, 3] and gpus.busy == {second.device}
    with machine("mps", [AMPLE]), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="mps").double()


def everything(paths, device, policy="confidence:threshold=0.5,max=3", **options):
    """A pair, and all that its recording and its live runs give, once their rounds are found equal.

    That includes the notes, as a shortcut that fails on a device would otherwise only give way to the slow path.
    """
    pair, lives = simlab.Pair(*paths, device=device, **options), []
    trees = pair.setup.drafter.grows_trees and "schedule" not in options
    with warnings.catch_warnings(record=True, action="always", category=simlab.SimlabWarning) as notes:
        trace = pair.record(PROMPTS[2:4], trees=["topk=2,steps=2"] * trees, **SHORT)
        requests = list(trace.requests())
        for setting in map(simlab.parse_policy, [policy, *["tree:topk=2,steps=2,nodes=4"] * trees]):
            runs = [pair.decode(r["id"], r["prompt"], setting, SHORT["max_new_tokens"]) for r in requests]
            lives.append([item for run in runs for item in run.rounds])
            if not pair.sampling.temperature:
                assert rounds_of(simlab.replay(trace, setting, A6000, **pair.decoding)) == counts_of(lives[-1])
    parts = [part for r in requests for part in (r, *r.get("proposals", ()), *r.get("branches", {}).values())]
    recorded = [[part.get(name) for name in ("output", "draft", "trees")] for part in parts]
    return pair, (recorded, lives, {str(note.message) for note in notes if note.category is simlab.SimlabWarning})


@cache
def paths_of(models, kind):
    if kind in HEADS:
        return MINIATURES[kind].write(models.folder / kind)
    return [model.name for model in (models.block_pair if kind in ("masked", "fast-dllm") else models.pair)(kind)]


@cache
def on_the_cpu(models, case):
    model, options = CASES[case]
    return everything(paths_of(models, model), "cpu", **options)[1]


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, "sampled") for name in MACHINES),
        *(("second of two GPUs", case) for case in ("two threads", "gpt_oss", "minimax", "sampled head")),
    ],
)
def test_a_device_gives_what_the_cpu_gives(models, machine, name, case):
    """test_device_check.py takes every other kind over one device."""
    (kind, free_bytes, device), (model, options) = MACHINES[name], CASES[case]
    paths = paths_of(models, model)
    with machine(kind, free_bytes) as devices:
        pair, found = everything(paths, device, **options)
        profile = measure_pair(pair, **QUICK_PROFILE)
    assert found == on_the_cpu(models, case) and profile.device in ("Stand-in GPU", "mps")
    assert devices.waited_for == devices.used == {torch.device(kind, len(free_bytes) - 1)}


@pytest.mark.parametrize(
    ("placement", "case"),
    [
        *(("two GPUs", case) for case in ("sampled", "qwen3_5_text", "masked", "fast-dllm", *HEADS)),
        # Offloading bears on how weights are reached, which these heads borrow from the target in different ways.
        *(("offloaded", case) for case in ("sampled", "masked", "EAGLE-3", "Qwen3.5's MTP", "DFlash")),
    ],
)
def test_a_model_spread_over_devices(models, machine, spread, placement, case):
    model, options = CASES[case]
    paths = paths_of(models, model)
    expected = on_the_cpu(models, case)
    spread(placement)
    with machine("cuda", [AMPLE, AMPLE]) as gpus:
        pair, found = everything(paths, "cuda", **options)
        if placement != "offloaded":
            measure_pair(pair, **QUICK_PROFILE)
    notes = {note for note in found[2] if "did not fit on the GPUs" not in note}
    assert (*found[:2], notes) == expected and gpus.waited_for == gpus.used
    assert (notes != found[2]) == (placement == "offloaded")
    assert pair.target.module.get_input_embeddings().weight.is_meta == (placement == "offloaded")


def test_accelerate_spreads_a_model_that_one_gpu_cannot_hold(models, machine):
    paths = paths_of(models, "gemma4_text")
    with machine("cuda", [round(share * simlab.Model(paths[0]).weight_bytes) for share in (1.2, 2.0)]):
        pair, found = everything(paths, "auto")
        assert measure_pair(pair, **QUICK_PROFILE).device == "2 x Stand-in GPU"
    assert found == everything(paths, "cpu")[1]


def test_an_offloaded_model_is_recorded_and_checked_but_not_timed(models, machine):
    paths = paths_of(models, "llama")
    with machine("cuda", [simlab.Model(paths[0], device="cpu").weight_bytes]):
        for timed in (simlab.measure_profile, partial(simlab.validate, prompts=PROMPTS, hardware=A6000)):
            with pytest.raises(simlab.SimlabError, match="did not fit on the GPUs.*--target-config"):
                timed(*paths)
        assert simlab.check_device(*paths, PROMPTS[2:3], max_new_tokens=4).passed


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "gpt_oss", "masked"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_the_size_of_the_weights_is_known_before_they_load(models, kind, dtype):
    model = simlab.Model(paths_of(models, kind)[1], dtype)
    assert model.weight_bytes == pytest.approx(sum(part.nbytes for part in model.module.parameters()), rel=0.02)


@pytest.mark.parametrize("case", ["llama", "EAGLE-3"])
def test_a_pair_that_fits_one_gpu_takes_only_that_one(models, machine, case):
    paths = paths_of(models, case)
    with machine("cuda", [1000, AMPLE, AMPLE]) as gpus:
        simlab.generate(*paths, PROMPTS[2:3], "static:k=2", max_new_tokens=4)
    assert gpus.used == {torch.device("cuda:1")}


@pytest.mark.parametrize("how", ["record", "generate"])
def test_a_target_leaves_room_for_its_head(models, machine, how):
    """Each GPU could hold the target alone, but not its head too."""
    target, head = paths_of(models, "EAGLE-3")
    free_bytes = round(simlab.Model(target).weight_bytes / 0.74)
    head_bytes = (Path(head) / "model.safetensors").stat().st_size
    with machine("cuda", [free_bytes] * 2):
        model = simlab.Model(target)
        getattr(simlab, how)(model, head, PROMPTS[2:3], max_new_tokens=4)
        held = sum(part.nbytes for part in model.module.parameters() if part.device == torch.device(model.home))
        assert len(model.devices) == 2 and held + head_bytes <= 0.9 * free_bytes


@pytest.mark.parametrize("case", ["sampled", "two threads", "masked", "sampled head", *HEADS])
def test_a_drafter_on_another_device(models, machine, case):
    model, options = CASES[case]
    paths = paths_of(models, model)
    with machine("cuda", [AMPLE] * 3) as gpus:
        found = everything(paths, "cuda:2", drafter_device="cuda:1", **options)[1]
    assert found == on_the_cpu(models, case) and torch.device("cuda:0") not in gpus.waited_for


@pytest.mark.parametrize("name", MACHINES)
def test_recording_frees_each_model_without_torch_accelerator(models, machine, name):
    (kind, free_bytes, device), paths = MACHINES[name], paths_of(models, "llama")
    with machine(kind, free_bytes) as devices:
        trace = simlab.record(*paths, PROMPTS, device=device, **SHORT)
    assert devices.emptied == 2 and trace.header.get("device").startswith(kind)


@pytest.mark.parametrize("case", ["llama", "masked", "fast-dllm", "EAGLE-3", "DFlash"])
def test_no_clock_runs_before_the_models_are_warm_or_while_a_gpu_works(models, machine, monkeypatch, case):
    (model, options), passes, readings = CASES[case], Counter(), []
    paths = paths_of(models, model)

    def clock():
        readings.append((set(gpus.busy), set(passes)))
        return time.perf_counter()

    def count(layer, inputs, output):
        if isinstance(layer, torch.nn.Embedding):
            passes[layer] += 1

    for module in ("pair", "profiler"):
        monkeypatch.setattr(
            import_module(f"simlab.recording.live.{module}"), "time", SimpleNamespace(perf_counter=clock)
        )
    with machine("cuda", [AMPLE]) as gpus, torch.nn.modules.module.register_module_forward_hook(count):
        simlab.generate(*paths, PROMPTS[2:3], "static:k=2", max_new_tokens=4, **options)
        assert readings[0][1] == set(passes) and len(passes) > 1
        simlab.measure_profile(*paths, **options, **QUICK_PROFILE)
    assert len(readings) > 20 and not any(busy for busy, _ in readings)


@pytest.mark.parametrize("package", ["torch", "accelerate"])
def test_the_lower_bounds_are_enough_for_transformers(package):
    from transformers.dependency_versions_table import deps

    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["record"]
    ours = next(Requirement(text) for text in wanted if Requirement(text).name == package)
    assert all(bound.version in Requirement(deps[package]).specifier for bound in ours.specifier)
