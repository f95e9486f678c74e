"""The flags with which a sweep states a what-if."""

import json

import numpy as np
import pytest
from conftest import A6000, DATA, FLAT, LIVE
from reference import random_requests

import simlab

CURVED = {"draft_ms": 1.0, "target_ms": 10.0, "verify_ms": {2: 10.0, 3: 12.0, 5: 18.0}}
BATCHED = {"draft_ms": 1.0, "target_ms": 10.0, "batch": {4: {"target_ms": 12.0, "verify_ms": {2: 13.0}}}}


def speedups(trace, profile, **options):
    return simlab.sweep(trace, "static:k=1..6", simlab.Profile(**profile), **options)["speedup"].tolist()


def test_a_flat_profile_is_tilted(run):
    flags = ["--hardware", A6000, "--verify-token-ms", 1.5, "--overhead-ms", 4]
    for row in run.json("sweep", LIVE, "--policy", "static:k=1..4", *flags)["rows"]:
        total_ms = row["draft_passes"] * 6.1 + row["rounds"] * (52.6 + 4) + row["drafted"] * 1.5
        assert row["speedup"] == pytest.approx(row["tokens"] * 52.6 / total_ms) and row["pricing"] == "curve"
    assert (
        run.json("sweep", LIVE, "--policy", "static:k=8", "--draft-ms", 1, "--target-ms", 9, *flags[2:])["notes"] == []
    )
    assert "--overhead-ms" in run.error("sweep", LIVE, "--hardware", A6000, "--overhead-ms", -1)


@pytest.mark.parametrize(("token_ms", "curve"), [(2, CURVED["verify_ms"]), (1, {2: 10.0, 3: 11.0, 5: 14.0}), (0, {})])
def test_a_curve_keeps_its_shape(live, token_ms, curve):
    by_hand = speedups(live, CURVED | {"verify_ms": curve})
    assert speedups(live, CURVED, verify_token_ms=token_ms) == pytest.approx(by_hand)


def test_a_batch_pays_for_the_tokens_of_all_its_requests(live):
    by_hand = BATCHED | {"batch": {4: {"target_ms": 12.0, "verify_ms": {2: 15.0}}}}
    found = speedups(live, BATCHED, verify_token_ms=0.5, batch_size=4)
    assert found == pytest.approx(speedups(live, by_hand, batch_size=4))


def test_a_group_is_replayed_as_a_trace_of_its_own():
    header, requests = random_requests(0, count=6)
    requests = [request | {"group": ["math", None][index % 2]} for index, request in enumerate(requests)]
    trace = simlab.Trace.from_requests(header, requests)
    for group, first in (("math", 0), ("(none)", 1)):
        alone = simlab.Trace.from_requests(header, requests[first::2])
        assert speedups(trace, CURVED, group=group) == speedups(alone, CURVED)
    with pytest.raises(simlab.SimlabError, match="Did you mean 'math'"):
        speedups(trace, CURVED, group="maths")


def test_of_rows_that_differ_by_rounding_the_first_is_best(live):
    table = simlab.sweep(live, "static:k=1..4", A6000).assign(speedup=[1.0, 2.0, 2.0 + 1e-14, 2.0])
    assert simlab.best(table)["policy"].tolist() == ["static:k=2"]


def test_costs_take_grids(run, live):
    table = simlab.sweep(live, "static:k=2/4", draft_ms=[1, 3], target_ms="10/20", overhead_ms=[0, 1])
    assert len(table) == 16 and table["is_best"].sum() == 8 == len(simlab.best(table))
    total_ms = table["draft_passes"] * table["draft_ms"] + table["rounds"] * (table["target_ms"] + table["overhead_ms"])
    assert np.allclose(table["speedup"], table["tokens"] * table["target_ms"] / total_ms)
    flags = ("sweep", LIVE, "--policy", "static:k=2", "--hardware", A6000, "--draft-ms")
    assert [row["draft_ms"] for row in run.json(*flags, "1..6")["rows"]] == [1, 2, 3, 4, 5, 6]
    assert run(*flags, "1..6").stdout.startswith("Speculation pays in 6 of 6 cases")
    assert "limit of 1,000" in run.error(*flags, "1..2000")
    with pytest.raises(simlab.SimlabError, match="`simlab.sweep` takes several"):
        simlab.replay(live, "static", A6000, draft_ms=[1, 3])
    with pytest.raises(simlab.SimlabError, match="draft_ms takes numbers"):
        simlab.sweep(live, "static", A6000, draft_ms=[1, "x"])


def as_trace(outcomes):
    """A trace whose drafter is right where these texts have a 1."""
    requests = [
        {"id": str(n), "prompt": [1], "output": [1] * len(row), "draft": [*map(int, row)]}
        for n, row in enumerate(outcomes)
    ]
    return simlab.Trace.from_requests({"kind": "autoregressive"}, requests)


@pytest.mark.slow
@pytest.mark.parametrize("recorded", range(3))
def test_another_acceptance_holds_a_real_drafter_of_that_acceptance(recorded):
    traces = [as_trace(rows) for rows in json.loads((DATA / "drafters-right.json").read_text()).values()]
    for other in (trace for trace in traces if trace is not traces[recorded]):
        truth = simlab.sweep(other, "static:k=1/3/8", **FLAT)
        guess = simlab.sweep(traces[recorded], "static:k=1/3/8", acceptance=truth["acceptance_rate"][0], **FLAT)
        assert guess["acceptance_rate"][0] == pytest.approx(truth["acceptance_rate"][0], abs=0.005)
        assert truth["speedup"].between(guess["fidelity_low"], guess["fidelity_high"])[1:].all()
        assert (guess["fidelity"] == "estimated").all() and (guess["fidelity_high"] < 1.6 * guess["fidelity_low"]).all()


@pytest.mark.parametrize("acceptance", [0.3, 0.8])
def test_independent_tokens_follow_the_closed_form_at_another_acceptance(acceptance):
    trace = as_trace(np.random.default_rng(0).random((4, 1000)) < 0.6)
    row = simlab.replay(trace, "static:k=4", acceptance=acceptance, **FLAT).summary
    tokens = (1 - acceptance**5) / (1 - acceptance)
    assert row["tokens_per_round"] == pytest.approx(tokens, rel=0.04)
    assert row["fidelity_low"] < tokens / 1.4 < row["fidelity_high"]


def test_a_traces_own_acceptance_changes_nothing_and_signals_follow_their_tokens():
    trace = simlab.synthetic_trace(0.6, requests=6, tokens=200, depth=4)
    own = simlab.replay(trace, "static:k=1", **FLAT).summary["acceptance_rate"]
    same, real = (simlab.replay(trace, "confidence:max=4", acceptance=at, **FLAT) for at in (own, None))
    assert same.speedup == pytest.approx(real.speedup)
    # A token that is made right becomes as sure as the right ones, so fewer drafts stop early.
    better = simlab.replay(trace, "confidence:max=4", acceptance=0.95, **FLAT)
    assert better.summary["mean_drafted"] > real.summary["mean_drafted"] + 0.3 and len(better.rounds)


def test_a_head_takes_another_acceptance_and_what_cannot_is_refused(live):
    head = simlab.load_trace("smollm2-135m-eagle3").take(range(6))
    rows = simlab.sweep(head, "static:k=1/4", A6000, acceptance=[0.1, 0.7])
    assert rows["acceptance_rate"][::2].tolist() == pytest.approx([0.1, 0.7], abs=0.02)
    assert (
        rows["tokens_per_round"][1]
        < simlab.replay(head, "static:k=4", A6000).summary["tokens_per_round"]
        < rows["tokens_per_round"][3]
    )
    for call, message in (
        (lambda: simlab.replay(head, "confidence:max=4", A6000, acceptance=0.7), "only a draft model has signals"),
        (lambda: simlab.replay(live, "static", A6000, acceptance=0.7, drafter="lookup"), "one model"),
        (lambda: simlab.replay(live, "static", A6000, acceptance=70), "from 0 to 1"),
        (lambda: simlab.load(live, "static", A6000, acceptance=0.7, concurrency=1), "under load"),
    ):
        with pytest.raises(simlab.SimlabError, match=message):
            call()


@pytest.mark.slow
def test_what_reach_names_gives_the_speedup(run):
    trace, grid = simlab.synthetic_trace(0.6, requests=3, tokens=150, depth=4), "static:k=2/4"
    found = simlab.reach(trace, 2, grid, draft_ms=2, target_ms=10)
    assert found.today["speedup"] < 2 and found.frontier["draft_ms"].dropna().is_monotonic_increasing
    cheaper = simlab.sweep(trace, grid, draft_ms=found.draft_ms.value, target_ms=10)
    surer = simlab.sweep(trace, grid, draft_ms=2, target_ms=10, acceptance=found.acceptance.value)
    assert cheaper["speedup"].max() == pytest.approx(2) and surer["speedup"].max() == pytest.approx(2, rel=0.01)
    trace.save("t.parquet")
    flags = ("sweep", "t.parquet", "--policy", "static:k=4", "--draft-ms", 2, "--target-ms", 10, "--reach")
    printed = run(*flags, 3.5, "--plot", "frontier.svg").stdout  # Perfect drafts give 5 / 1.8, and free ones about 2.3.
    assert printed.startswith("Neither a cheaper drafter nor a higher acceptance reaches 3.5x alone. Together they can")
    assert "takes one value" in run.error(*flags, 2, "--draft-ms", 3)


def test_the_table_of_tokens_has_their_text_and_the_targets():
    trace = simlab.load_trace("gpt2-distilgpt2").take([0])
    table, output = simlab.drafted_tokens(trace, "static:k=4"), next(trace.requests())["output"]
    for row in table[table["judged"]].itertuples():
        assert (
            row.target_token == output[row.start + row.length - 1] and (row.token == row.target_token) == row.accepted
        )
        assert (row.text, row.target_text) == tuple(
            trace.header.token_text[one] for one in (row.token, row.target_token)
        )
    assert table["target_token"].isna().equals(~table["judged"]) and table["text"].notna().all()
