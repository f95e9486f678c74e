"""The flags with which a sweep states a what-if."""

import pytest
from conftest import A6000, LIVE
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
