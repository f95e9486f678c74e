"""On a long trace, a report tries the usual settings on a sample first, and still gives the answers of them all."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from conftest import A6000
from report_cases import cases_of

import simlab
from simlab.policies.specs import parse_grid
from simlab.reporting import screening
from simlab.simulation.sweeps import folds

pytestmark = pytest.mark.compiled
TIMES = {"draft_ms": 1, "target_ms": 10}


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(screening, "_SAMPLE_TOKENS", 4000)
    monkeypatch.setattr(screening, "_LARGEST_SHARE", 0.9)


@pytest.mark.parametrize("seed", range(3))
def test_each_policy_scores_as_it_does_with_every_setting_replayed(seed):
    asked = {"hardware": [A6000, "m4-mlx-qwen2.5-7b"], "policies": ["confidence", "heuristic"], "seed": seed}
    both = (cases_of("smollm2-1.7b-135m", full=full, **asked) for full in (False, True))
    for quick, whole in zip(*both, strict=True):
        quick, whole = quick.comparison, whole.comparison
        assert len(quick.sweep) < len(whole.sweep) / 2
        for column in ("tuned_on_all", "speedup", "speedup_low", "speedup_high"):
            assert quick.methods[column].tolist() == pytest.approx(whole.methods[column].tolist(), rel=0.005)
        assert quick.methods["settings"].equals(whole.methods["settings"])
        assert not (quick.methods["edge"].astype(bool) & ~whole.methods["edge"].astype(bool)).any()
        figures = whole.sweep.set_index("policy")["speedup"][quick.sweep["policy"]]
        assert quick.sweep["speedup"].tolist() == pytest.approx(figures.tolist(), rel=1e-12)


def test_what_the_user_gave_and_what_learns_is_always_replayed():
    policies = ["confidence", "confidence:threshold=0.99,max=1", "bandit", "heuristic:start=1..8,max=2/9"]
    quick, whole = (
        cases_of("smollm2-1.7b-135m", policies=policies, full=full, **TIMES)[0].comparison.sweep
        for full in (False, True)
    )
    dropped = whole[~whole["policy"].isin(quick["policy"])]
    assert set(dropped["family"]) == {"confidence"} and policies[1] in set(quick["policy"])


def test_a_few_long_requests_that_hold_most_tokens_decide():
    """Among 2,000 short requests that a drafter gets wrong, 4 long ones that it gets right favour the longest drafts."""
    short = [{"id": str(n), "accepted": [0] * 4} for n in range(2000)]
    long = [{"id": f"long-{n}", "accepted": np.minimum(np.arange(5000)[::-1], 60).tolist()} for n in range(4)]
    trace = simlab.Trace.from_requests({"kind": "lengths"}, short + long)
    quick, whole = (cases_of(trace, policies="heuristic", full=full, **TIMES)[0].comparison for full in (False, True))
    assert len(quick.sweep) < len(whole.sweep)
    pd.testing.assert_series_equal(quick.methods["tuned_on_all"], whole.methods["tuned_on_all"], rtol=0.005)


def test_a_fit_takes_only_some_samples_of_a_few_much_repeated_prompts(live, monkeypatch):
    requests = [one | {"id": f"{one['id']}-{n}"} for n in range(20) for one in live.requests()]
    trace, seen = simlab.Trace.from_requests(live.header.fields(), requests), []
    monkeypatch.setattr(folds, "_MOST_FIT_TOKENS", 2 * sum(len(one["output"]) for one in live.requests()))
    monkeypatch.setattr(folds, "token_table", lambda sample, *_: seen.append(sample) or simlab.drafted_tokens(sample))
    folds.in_folds(parse_grid("disco"), trace, simlab.Options())
    assert Counter(one["id"].rpartition("-")[0] for one in seen[0].requests()) == {
        one["id"]: 2 for one in live.requests()
    }
