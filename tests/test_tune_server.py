"""GGUF files and `tune`, against a real llama-server."""

import json
import shlex
import shutil
import sys

import pytest
from conftest import ROOT, program

import simlab
from simlab.engines.llamacpp.models import Models

FLAGS = "-c 512 -t 1 -fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32"
PROMPTS = [
    "Repeat this line twice: the quick brown fox jumps over the lazy dog",
    "What is 2+2?",
    "Repeat this: 🐱🐶🐱🐶",  # its tokens are parts of characters
    "Count from one to twenty in words.",
]


def written(folder, **options):
    """Yield one model, rounded finely and coarsely, so that the drafter is mostly right."""
    program("llama-server")
    pytest.importorskip("torch")  # to write the files
    sys.path.append(str(ROOT / "benchmarks"))
    from gguf_files import write_gguf

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    yield [write_gguf(name, folder / f"{kind}.gguf", kind, **options) for kind in ("Q8_0", "Q4_0")]
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    yield from written(tmp_path_factory.mktemp("gguf"), unpacked=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """These have two layers, for the tests to which the outputs do not matter."""
    yield from written(tmp_path_factory.mktemp("gguf"), layers=2)


def test_replay_gives_the_servers_counts(whole_files):
    trace = simlab.record(*whole_files, PROMPTS, max_new_tokens=20, depth=5, server_flags=FLAGS)
    requests, models = list(trace.requests()), Models(*whole_files, server_flags=FLAGS)
    assert any(request["output"][-1] in trace.header.eos for request in requests)
    assert "🐱" in "".join(requests[2]["text"])
    assert all(request["branches"] for request in requests[1:3])
    for k, p_min in ((3, 0), (5, 0.5)):
        result = simlab.replay(trace, f"llamacpp:max={k},p_min={p_min}", draft_ms=1, target_ms=9)
        assert result.summary["fidelity"] == "exact"
        with models.serve(models.settings_at(k, p_min)) as server:
            replies = [server.complete(request["prompt"], 20, False).fields for request in requests]
        for request, reply, row in zip(requests, replies, result.requests.itertuples()):
            drafted, accepted = (reply["timings"].get(key, 0) for key in ("draft_n", "draft_n_accepted"))
            assert (reply["tokens"], drafted) == (request["output"], row.drafted)
            # Recent builds leave a final EOS uncounted, and older ones count the drafted tokens behind it too.
            assert accepted - row.accepted in (range(-1, k) if request["output"][-1] in trace.header.eos else [0])
    own = simlab.replay(trace, "static:k=5", draft_ms=1, target_ms=9, drafter="recorded:rounds=simlab").rounds
    assert (own[own["start"] == 0]["drafted"] > 0).all()


@pytest.mark.slow
def test_tune_runs_from_the_files_to_flags_that_the_server_takes(files, run, write, tmp_path, no_figures):
    command = ["tune", "--target", files[0], "--drafter", files[1], "--prompts", write("p.txt", "\n".join(PROMPTS))]
    sizes = ("--max-new-tokens", 16, "--depth", 3, "--repeats", 1)
    result = json.loads(run(*command, *sizes, "--json", "--out", "out", "--", *FLAGS.split()).stdout)
    assert {"speculate", "settings", "predicted_speedup", "measured_speedup"} <= result.keys()
    assert result == json.loads((tmp_path / "out" / "tune.json").read_text()) and result["replayed"] > 300
    assert result["timed"][0]["drafted"] == 0 and all(row["tok_s"] > 0 for row in result["timed"])
    model = next(row for row in result["timed"] if row["kind"] == "draft model")
    assert model["accepted"] > 0.4 * model["drafted"] > 0 and str(files[1]) in shlex.split(model["settings"])
    assert (tmp_path / "out" / "report" / "index.html").exists()
    later = run("replay", "out/trace.parquet", "--hardware", "out/profile.toml", "--policy", model["policy"], "--json")
    assert "another pair" not in later.stderr and json.loads(later.stdout)["speedup"] < 1.5


@pytest.mark.slow
def test_a_drafter_with_another_tokenizer_is_refused(files, tmp_path):
    other = tmp_path / "other.gguf"
    other.write_bytes(files[1].read_bytes().replace(b"<empty_output>", b"<other_output>", 1))
    with pytest.raises(simlab.SimlabError, match="(?s)drafts nothing.*compatible"):
        simlab.record(files[1], other, PROMPTS, server_flags=FLAGS)
    other.unlink()
