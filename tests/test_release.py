"""A program written against release 0.1.0 keeps working, and gets the same figures."""

import dataclasses
import json
import pkgutil

import pytest
import released
from conftest import DATA

import simlab
from simlab.policies.base import HOOKS

RELEASE = json.loads((DATA / "release-0.1.0.json").read_text())
# Undocumented, and of use only to simlab's own loop: a log's rounds had hooks that nothing called.
INTERNAL = {"simlab.Options.setup", *(f"simlab.policies.Recorded.{name}" for name in (*HOOKS, "needs"))}


def test_every_name_and_argument_is_still_there():
    pytest.importorskip("torch")
    for path, old in RELEASE["python"].items():
        if path in INTERNAL:
            continue
        owner, _, name = path.rpartition(".")
        holder = pkgutil.resolve_name(owner)
        assert hasattr(holder, name) or name in released.members(holder), path
        if old is not None and any(old.values()):  # pydantic shows no signature until a model is first used
            new = released.parameters(getattr(holder, name))
            assert new["positional"][: len(old["positional"])] == old["positional"], path
            assert set(old["named"]) <= {*new["named"], *new["positional"]}, path
            assert set(new["required"]) <= set(old["required"]), path


def test_every_flag_is_still_there():
    now = released.flags()
    for command, flags in RELEASE["flags"].items():
        assert set(flags) <= set(now[command]), command


@pytest.mark.parametrize("case", released.CASES)
def test_the_built_in_policies_give_the_same_figures(case):
    now = released.figures(case)
    assert now.keys() == RELEASE[case].keys()
    for policy, figures in RELEASE[case].items():
        assert now[policy][0] == figures[0] and now[policy][1:] == pytest.approx(figures[1:], rel=1e-12), policy


def test_an_export_that_it_left_uncompressed_under_a_gz_name_opens(write):
    stored = DATA / "format-1" / "autoregressive.jsonl"
    misnamed = simlab.load_trace(write("t.jsonl.gz", stored.read_bytes()))
    assert list(misnamed.requests()) == list(simlab.load_trace(stored).requests())


def test_a_replay_is_still_a_dataclass_with_its_requests(live):
    result = simlab.replay(live, "static:k=3", "a6000-qwen2.5-7b")
    assert [field.name for field in dataclasses.fields(result)][:3] == ["summary", "requests", "notes"]
    fewer = dataclasses.replace(result, requests=result.requests[:2])
    assert (len(fewer.requests), fewer.speedup, len(fewer.rounds)) == (2, result.speedup, result.summary["rounds"])


def test_a_subclass_of_hf_adaptive_can_still_count_its_samples(live):
    counts = []

    class Counting(simlab.policies.BUILT_IN["hf-adaptive"]):
        def update(self, draft):
            before = self.samples
            super().update(draft)
            counts.append((self.samples - before, min(draft.accepted + 1, draft.length)))

    simlab.replay(live, Counting(), "a6000-qwen2.5-7b")
    assert counts and all(added == seen for added, seen in counts)
