"""A policy that picks each round's drafter, against a plain restatement of its rounds and their times."""

import pytest
from conftest import A6000, FLAT, rounds_of
from reference import drafter_traces, lookup, matching, proposal, random_profile, round_ms

import simlab
from simlab.traces import encode

COSTS = {"a": 0.5, "b": 2.0, "c": 5.0}


class Climbs(simlab.Policy):
    """It takes the next drafter after a draft that was cut short by the target, and gives each its own length."""

    at: int = simlab.state(0)
    length: int = simlab.scratch(0)

    def pick_drafter(self, draft):
        self.length = 2 + self.at
        return "abc"[self.at] if draft.start % 2 else self.at

    def limit(self, draft):
        return self.length

    def stop(self, draft):
        return draft.confidence < 0.2

    def update(self, draft):
        self.at = (self.at + (draft.accepted < draft.length)) % 3


class Always(simlab.Policy):
    which, max = 0, 3

    def pick_drafter(self, draft):
        return self.which


def profiles(seed=0):
    base = random_profile(seed, dips=False)
    return [base.model_copy(update={"name": n, "drafter": n, "draft_ms": ms}) for n, ms in COSTS.items()]


@pytest.mark.parametrize("seed", range(4))
def test_rounds_and_times_follow_the_picks(seed, monkeypatch):
    monkeypatch.setattr(encode, "GROUP_TOKENS", 60)
    traces, hardware = list(drafter_traces(seed).values()), profiles(seed)
    header, rounds, names, total_ms, unread_ms = traces[0].header.fields(), [], [], 0, 0
    for requests in zip(*(trace.requests() for trace in traces)):
        start, at, missed = 0, 0, [0, 0, 0]
        while start < len(output := requests[0]["output"]):
            draft, profile = [], hardware[at]
            for token, confidence in proposal(header, requests[at], start)[: 2 + at]:
                draft.append(token)
                if confidence < 0.2:
                    break
            accepted, context = matching(draft, output[start:]), len(requests[0]["prompt"]) + start
            total_ms += round_ms(profile, context, len(draft), accepted, len(draft))
            if draft and missed[at]:  # The profile's curve says what one pass over that many tokens takes.
                unread_ms += profile.draft_ms * max(profile.catchup(missed[at]) / profile.catchup(1), 1)
                missed[at] = 0
            missed = [count + (accepted + 1) * (other != at) for other, count in enumerate(missed)]
            rounds.append([start, len(draft), accepted, len(draft)])
            names.append("abc"[at] if draft else "(no draft)")
            start, at = start + accepted + 1, (at + (accepted < len(draft))) % 3
    result = simlab.replay([traces[0], traces[1].shuffled(1), traces[2].shuffled(2)], Climbs, hardware)
    assert rounds_of(result) == rounds and result.rounds["drafter"].tolist() == names and unread_ms > 0
    assert result.summary["total_ms"] == pytest.approx(total_ms + unread_ms) == result.shares["total_ms"].sum()
    assert result.summary["speedup_high"] >= result.summary["baseline_ms"] / total_ms * (1 - 1e-9)
    assert result.summary["speedup_low"] < result.speedup


def test_one_pick_throughout_is_that_drafter_alone_in_a_sweep():
    traces = drafter_traces().values()
    table = simlab.sweep(traces, [simlab.grid(Always, which="0..2"), "static:k=3"], profiles())
    alone, team = (table[table["family"] == family] for family in ("static", "Always"))
    assert team["speedup"].tolist() == pytest.approx(alone["speedup"].tolist()) and table["is_best"].sum() == 1
    ranked = simlab.rank_drafters(table).set_index("drafter_name")
    assert ranked["speedup_in_math"]["a+b+c"] == pytest.approx(ranked["speedup_in_math"].drop("a+b+c").iloc[0])


def test_a_head_and_a_diffusion_model_can_be_picked():
    for names in (["gpt2-distilgpt2", "gpt2-roberta"], ["smollm2-135m-eagle3"] * 2):
        traces = [simlab.load_trace(name).take([0, 1], f"{place}") for place, name in enumerate(names)]
        picked = simlab.replay(traces, Always(which=1), A6000)
        assert picked.speedup == pytest.approx(simlab.replay(traces[1], "static:k=3", A6000).speedup)


def test_a_stacks_members_can_be_picked():
    trace = drafter_traces()["a"]
    result = simlab.replay(trace, Always(which=1), drafter="recorded+lookup:ngram=2", **FLAT)
    request = next(trace.requests())
    for row in result.rounds_of(request["id"]).itertuples():
        draft = lookup(request["prompt"] + request["output"][: row.start], 2, 1, False, [0])
        assert row.draft == draft[: min(3, 23 - row.start)] and not row.passes


def test_what_cannot_be_picked_is_refused(run):
    traces = list(drafter_traces().values())

    class Thrifty(Always):
        def limit(self, draft):
            return 3 if draft.draft_ms < 1 else 1

    for given, policy, options, message in (
        (traces[0], Always, {}, "Give several traces"),
        (traces, "static", {}, "no method pick_drafter"),
        (traces, Always(which=3), {}, "must answer one of a, b, c"),
        (traces, Always, {"batch_size": 2}, "one request at a time"),
        (traces, Thrifty, {}, "each drafter has its own"),
        ([traces[0], drafter_traces(1)["b"]], Always, {}, "not of one target's outputs"),
    ):
        with pytest.raises(simlab.SimlabError, match=message):
            simlab.replay(given, policy, A6000, **options)
