"""Every form in which simlab has stored a trace or a profile opens whole."""

import json

import pytest
from conftest import DATA

import simlab
from simlab.core import files
from simlab.traces.forms import FORMS
from simlab.traces.header import TRACE_KINDS

STORED = DATA / "format-1"
TIMES = {"draft_ms": 1, "target_ms": 20}


def as_written(name):
    header, *requests = map(json.loads, (STORED / f"{name}.jsonl").read_text().splitlines())
    return header, requests


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("*.parquet")))
def test_a_trace_opens_whole(name):
    header, requests = as_written(name)
    for trace in (simlab.load_trace(STORED / f"{name}.{ending}") for ending in ("parquet", "jsonl")):
        assert header.items() <= trace.header.fields().items() and list(trace.requests()) == requests


def test_every_kind_has_a_stored_trace():
    assert {as_written(path.stem)[0]["kind"] for path in STORED.glob("*.parquet")} == set(FORMS) == set(TRACE_KINDS)


def test_a_stored_tree_replays_by_its_ranks():
    _, [request] = as_written("trees")
    start, accepted = 1, [0]  # the first token comes from the prefill
    while start < len(request["output"]):
        ranks = request["trees"]["topk=2,steps=3"][start][: len(request["output"]) - start - 1]
        accepted.append(sum(rank < 3 for rank in ranks))
        start += accepted[-1] + 1
    result = simlab.replay(STORED / "trees.parquet", "tree:topk=2,steps=3,nodes=3", compiled=False, **TIMES)
    assert result.rounds["accepted"].tolist() == accepted and sum(accepted)


def test_a_stored_gguf_trace_replays_by_the_servers_rules():
    rounds = simlab.replay(STORED / "gguf.parquet", "static:k=2", compiled=False, **TIMES).rounds
    assert rounds["drafted"].tolist()[:2] == [0, 2]  # llama.cpp's first token comes with the prompt


def test_the_stored_profiles_open_whole_and_hold_every_key():
    def within(stored, opened):
        return all(within(stored[key], opened[key]) for key in stored) if isinstance(stored, dict) else stored == opened

    keys = {"name"}
    for path in [*STORED.glob("*.toml"), *DATA.glob("profile-*.toml"), DATA / "streams" / "profile.toml"]:
        assert within(stored := files.read_toml(path), simlab.load_profile(path).model_dump(mode="json"))
        keys |= stored.keys()
    assert keys == simlab.Profile.model_fields.keys()
