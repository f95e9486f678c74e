"""Notes are data, and each reaches the user once."""

import copy
import json
import pickle
import warnings

import pytest
from conftest import A6000, FLAT, LIVE

import simlab
from simlab.core.notes import Note, briefly, holding, notify
from simlab.core.progress import progress_bar

CALLS = {
    "replay": lambda: simlab.replay(LIVE, "oracle", A6000).notes,
    "sweep": lambda: simlab.sweep(LIVE, ["static:k=1..3", "tree"], A6000, skip_unanswerable=True).attrs["notes"],
    "compare": lambda: simlab.compare(LIVE, "confidence:threshold=0.5", A6000).notes,
    "recommend": lambda: simlab.recommend(LIVE, A6000, "vllm", batch_size=[1, 2]).notes,
    "advise": lambda: simlab.advise(k=3, acceptance_rate=0.6, hardware=A6000).notes,
    "estimate": lambda: simlab.estimate(0.7, A6000).attrs["notes"],
    "load": lambda: simlab.load(LIVE, "static", A6000, rate=900, requests=20, max_batch=2).notes,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_warns_once_of_each_of_its_notes_and_of_no_other(name):
    with warnings.catch_warnings(record=True, action="always") as caught:
        notes = CALLS[name]()
    assert [warning.message.args[0] for warning in caught] == notes and len(set(notes)) == len(notes) > 1
    assert {warning.filename for warning in caught} == {__file__}
    assert all(note.code and note.severity in ("info", "caveat", "void") for note in notes)


def test_a_note_is_text_that_keeps_its_fields():
    note = next(note for note in simlab.replay(LIVE, "static", A6000).notes if note.code == "other-models")
    for twin in (note, copy.deepcopy(note), pickle.loads(pickle.dumps(note))):
        assert (twin, twin.subject, twin.severity) == (json.loads(json.dumps(note)), A6000, "void")


def test_a_name_that_reads_like_a_note_changes_nothing(run, no_figures, tmp_path):
    simlab.Profile(**FLAT).save("runs interpreted, which is slower, as it does not compile.toml")
    run("report", LIVE, "--hardware", next(tmp_path.glob("*.toml")), "--policy", "static", "--out", "r")
    assert "has not timed" in (tmp_path / "r" / "tables" / "main.tex").read_text()


def test_the_command_line_prints_a_note_once(run):
    lines = run("sweep", LIVE, LIVE, "--policy", "static:k=1/2", "--hardware", A6000, "--batch-size", "1/2").stderr
    assert len(set(lines.splitlines())) == len(lines.splitlines()) > 1


def test_notes_wait_for_the_answer_unless_a_long_job_begins_and_survive_an_error():
    shown = []
    with pytest.raises(KeyboardInterrupt), holding(shown.append):
        notify("a", "Before.")
        assert not shown
        with progress_bar("Work", 1, show=True):
            assert shown == [["Before."]]
            notify("b", "During.")
            assert shown[1:] == [["During."]]
        notify("c", "After.")
        assert len(shown) == 2
        raise KeyboardInterrupt
    assert shown[2:] == [["After."]]


def test_the_gravest_note_comes_first_and_notes_on_several_subjects_share_a_line():
    untimed = [Note("untimed", f"'{name}' has not timed {part}.", name) for name, part in ("AX", "BX", "CY", "DX")]
    notes = [Note("ran", "It ran.", severity="info"), *untimed, Note("made-up", "It is made up.", severity="void")]
    assert briefly(notes) == [
        "It is made up.",
        "'A' has not timed X. The same holds for B, D.",
        "'C' has not timed Y.",
        "It ran.",
    ]
