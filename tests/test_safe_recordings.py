"""A recording, which may have cost hours, is neither lost nor mixed with another."""

import shutil
from pathlib import Path

import pytest

import simlab
from simlab import SimlabError

pytest.importorskip("torch")
from simlab.recording.local_stages import LocalRecording


@pytest.fixture
def record(models, write):
    write("p.txt", "one two\nthree\n")
    return ("record", "--target", models.path(), "--prompts", "p.txt", "--max-new-tokens", 4)


def test_an_output_that_names_an_input_is_refused(record, models, run, write):
    write("template.txt", "Say {prompt}")
    shutil.copytree(models.path(), "model")
    run(*record, "--out", "t.parquet")
    for name, command in {
        "p.txt": record,
        "template.txt": (*record, "--template", "template.txt"),
        "model/config.json": ("record", "--target", "model", *record[3:]),
        "model/model.safetensors": ("profile", "--target", "model"),
        "t.parquet": ("record", "--drafter", "model", "--completions", "t.parquet"),
    }.items():
        before = Path(name).read_bytes()
        assert "also an input" in run.error(*command, "--out", name)
        assert Path(name).read_bytes() == before
    with pytest.raises(SimlabError, match="also an input"):
        simlab.record("model", None, "p.txt", out="p.txt")
    for _ in range(2):
        run("record", "--target", "model", *record[3:], "--out", "model/t.parquet")


@pytest.mark.parametrize(("out", "old"), [("t.parquet", "t.parquet.old{}"), ("t.jsonl.gz", "t.jsonl.old{}.gz")])
def test_a_finished_recording_is_kept_beside_the_new_one(out, old, record, run):
    run(*record, "--out", out)
    assert "kept" not in run(*record, "--out", out).stderr  # the same again
    for number, tokens in ((1, 5), (2, 6)):
        assert old.format(number) in run(*record[:-1], tokens, "--out", out).stderr
    assert [simlab.load_trace(name).header.max_new_tokens for name in (old.format(1), old.format(2), out)] == [4, 5, 6]


def test_the_users_files_in_the_partial_folder_stay(record, run, write):
    theirs = [write(f"t.parquet.partial/{name}", "{}") for name in ("my-notes.json", "sub/output-1.json")]
    run(*record, "--out", "t.parquet")
    assert sorted(path for path in Path.cwd().glob("t.parquet.partial/**/*") if path.is_file()) == theirs
    write("t.parquet.partial/settings.json", '{"theme": "dark"}')
    assert "settings.json is damaged, or was not written by simlab" in run.error(*record, "--out", "t.parquet")
    assert Path("t.parquet.partial/settings.json").read_text() == '{"theme": "dark"}'


def test_a_second_recording_into_one_output_is_refused(record, run, monkeypatch):
    Path("link").symlink_to("t.parquet")
    outputs, refusals = LocalRecording.outputs, []

    def meanwhile(self, *arguments):
        monkeypatch.setattr(LocalRecording, "outputs", outputs)
        refusals.extend(run.error(*record, "--temperature", 1, "--out", out) for out in ("t.parquet", "link"))
        outputs(self, *arguments)

    monkeypatch.setattr(LocalRecording, "outputs", meanwhile)
    run(*record, "--out", "t.parquet")
    assert len(refusals) == 2 and all("Another recording is running" in text for text in refusals)
    assert simlab.load_trace("t.parquet").header.temperature == 0 and not Path("t.parquet.partial").exists()


def test_an_interrupted_recording_frees_its_output(record, run, models, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as kept:
        patch.setattr(LocalRecording, "trace", lambda *arguments: 1 / 0)
        simlab.record(models.path(), None, "p.txt", max_new_tokens=4, out="t.parquet")
    assert "Resuming: 2 of 2" in run(*record, "--out", "t.parquet").stderr and kept


def test_a_model_in_another_precision_does_not_resume_a_recording(models, tmp_path, monkeypatch):
    def record(dtype):
        simlab.record(simlab.Model(models.path(), dtype), None, ["w1"], max_new_tokens=4, out=tmp_path / "t.parquet")

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LocalRecording, "trace", lambda *arguments: 1 / 0)
        record("bfloat16")
    with pytest.raises(SimlabError, match="dtype = 'bfloat16', not 'float32'"):
        record("float32")
