"""The comparison behind a report: equal tuning, and intervals that mean what they say."""

import numpy as np
import pytest
from conftest import A6000
from reference import random_requests
from scipy import stats

import simlab
from simlab.policies import BUILT_IN
from simlab.policies.fitting import folds_of
from simlab.simulation.choice import fastest_first
from simlab.simulation.statistics.entrants import entrants
from simlab.simulation.statistics.resampling import HeldOut, Resampler, best_and_ties
from simlab.simulation.student import student_t
from simlab.simulation.sweeps.folds import in_folds
from simlab.traces.trace import all_prompt_keys

STEEP = simlab.Profile(draft_ms=1.0, target_ms=10.0, verify_ms={4: 11.0, 5: 25.0, 6: 27.0})


def by_family(comparison):
    return comparison.methods.set_index("family")


@pytest.fixture(scope="module")
def usual(live):
    return simlab.compare(live, None, STEEP)


@pytest.mark.slow
def test_every_method_is_tuned_over_the_same_caps(usual):
    dynamic = usual.sweep.query("role == 'dynamic'")
    caps = {1, 2, 3, 4, 6, 8, 12, 16, 20}
    assert set(dynamic["family"]) == {name for name, cls in BUILT_IN.items() if cls.grid} - {"static"}
    assert all(set(rows["param_max"].dropna()) == caps for _, rows in dynamic.groupby("family"))
    assert caps < set(usual.sweep["param_k"]) and not any("tuned" in note for note in usual.notes)
    assert by_family(usual)["settings"].to_dict() == usual.sweep["family"].value_counts().to_dict()
    # On this curve a draft of four is dear, so an untuned cap would cost these policies far more than 3%.
    speedups = by_family(usual)["tuned_on_all"]
    assert (speedups[["confidence", "llamacpp", "entropy", "adaedl", "disco"]] > 0.97 * speedups["cost-aware"]).all()


def test_the_usual_grids_keep_the_released_settings(live):
    first, now = (
        {setting.spec for setting in entrants(live, None, simlab.Options(), True, grids).settings}
        for grids in ("0.1.0", "usual")
    )
    assert "heuristic:start=5" in first and first <= now


def test_a_capped_heuristic_follows_its_rule_and_an_uncapped_one_keeps_its_spec():
    assert simlab.parse_policy("heuristic:max=0").spec == "heuristic:start=5"
    rounds = simlab.replay(simlab.synthetic_trace(0.6, requests=5, tokens=64), "heuristic:start=5,max=3", A6000).rounds
    for _, own in rounds.groupby("id"):
        k = 3
        for row in own.iloc[:-1].itertuples():
            assert row.drafted == min(k, 63 - row.start)
            k = min(k + 2, 3) if row.accepted == row.drafted else max(k - 1, 1)


@pytest.mark.parametrize("bare", ["confidence", " Confidence: ", BUILT_IN["confidence"]])
def test_a_policy_named_with_no_values_gets_its_usual_grid(live, usual, bare):
    found = simlab.compare(live, [bare, "product:threshold=0.2/0.4"], STEEP)
    assert by_family(found).loc["confidence", "speedup"] == by_family(usual).loc["confidence", "speedup"]
    assert by_family(found)["settings"].to_dict() == {"static": 17, "confidence": 171, "product": 2, "oracle": 1}
    assert found.usual == ["static", "confidence"] and any("not tuned for 'product'," in note for note in found.notes)


def test_one_setting_is_called_untuned_and_an_unanswerable_name_is_refused(live):
    found = simlab.compare(live, simlab.parse_policy("confidence"), STEEP)
    assert by_family(found).loc["confidence", "settings"] == 1
    assert any(note.startswith("'confidence' ran at one setting") for note in found.notes)
    with pytest.raises(simlab.Unanswerable, match="lacks the signal"):
        simlab.compare(live, "confidence", STEEP, drafter="lookup")


@pytest.mark.slow
def test_a_users_policy_joins_all_the_usual_ones(live, usual):
    class Mine(simlab.Policy):
        max = 3

    found = simlab.compare(live.take([0, 1, 2]), simlab.grid(Mine, max="2..4"), STEEP, with_usual=True)
    assert set(found.methods["family"]) == {"Mine", *usual.methods["family"]} and "Mine" not in found.usual


@pytest.mark.parametrize(
    ("grid", "edge"),
    [
        ("threshold=0,max=1/2", "max=2 is the largest tried"),
        ("threshold=0,max=2..4", ""),
        ("threshold=0,max=6/8", "max=6 is the smallest tried"),
        ("threshold=0.2/0.5,max=1", ""),  # every threshold does the same
        ("threshold=0/1,max=3", ""),  # nothing lies below 0
    ],
)
def test_an_optimum_on_the_edge_of_its_grid_is_flagged(live, grid, edge):
    assert by_family(simlab.compare(live, f"confidence:{grid}", STEEP)).loc["confidence", "edge"] == edge


def test_a_grid_that_shares_one_fit_scores_as_each_setting_alone(live):
    settings = simlab.grid(BUILT_IN["calibrated"], worth="0.5/0.9", max="3/8")
    together = simlab.sweep(live, settings, STEEP)["total_ms"]
    keys = simlab.drafted_tokens(live).groupby("id", sort=False)["prompt_key"].first()
    for setting, total_ms in zip(settings, together):
        folds = vars(in_folds([setting], live, simlab.Options())[0])["_folds"]
        each = (
            simlab.replay(live.take([row]), folds.policies[folds.fold_of[key]], STEEP) for row, key in enumerate(keys)
        )
        assert total_ms == pytest.approx(sum(result.summary["total_ms"] for result in each))


def test_paired_intervals_agree_with_the_delta_method():
    trace, specs = simlab.synthetic_trace(0.7, requests=200, tokens=40), ["confidence:max=8", "product:max=8"]
    found = simlab.compare(trace, specs, STEEP)
    own, other = (simlab.replay(trace, spec, STEEP).requests["total_ms"].to_numpy() for spec in specs)
    margin = stats.t.ppf(0.975, 199) * stats.sem(other / other.mean() - own / own.mean())
    ratio, low, high = found.between("confidence", "product")
    assert ratio == pytest.approx(other.sum() / own.sum()) and np.log(high / low) / 2 == pytest.approx(margin, rel=0.1)
    pairs = found.pairs.set_index(["family", "other"])
    assert len(pairs) == 4 * 3 and pairs.loc[("product", "confidence"), "ratio_ci_high"] == pytest.approx(1 / low)
    with pytest.raises(simlab.SimlabError, match="Did you mean 'product'"):
        found.between("static", "produce")


def test_among_equal_methods_one_seldom_beats_all_and_the_pairs_agree_with_the_ties(usual):
    clear = 0
    for seed in range(100):
        resampler = Resampler(30, seed, resamples=200)
        totals = resampler.totals(np.random.default_rng(seed).lognormal(size=(2, 30), sigma=0.3))
        methods = {name: HeldOut(100 / own, 30, 1, 1, 100 / own[0]) for name, own in enumerate(totals.T)}
        clear += not best_and_ties(methods)[1]
    assert 1 <= clear <= 10
    beaten = usual.pairs.query(f"family == '{usual.best}' and beats")["other"]
    assert sorted([usual.best, *usual.ties, *beaten, "oracle"]) == sorted(usual.methods["family"])


def test_more_samples_of_the_same_prompts_do_not_narrow_an_interval(live):
    copies = (request | {"id": f"{request['id']}/{copy}"} for copy in range(9) for request in live.requests())
    repeated = simlab.Trace.from_requests(live.header, copies)
    once, often = (simlab.compare(trace, "confidence:threshold=0.2/0.5", A6000) for trace in (live, repeated))
    columns = ["speedup", "speedup_ci_low", "speedup_ci_high", "over_static_low"]
    assert np.allclose(once.methods[columns], often.methods[columns])
    once, often = (simlab.recommend(trace, A6000, "vllm") for trace in (live, repeated))
    assert once.speedup_low == pytest.approx(often.speedup_low)
    header, (request,) = random_requests(0, count=1)
    samples = simlab.Trace.from_requests(header, [request | {"id": name} for name in "abc"])
    assert simlab.compare(samples, "static", A6000).verdict.startswith("One prompt")


@pytest.mark.parametrize("first", ["", "/1"])
def test_later_turns_of_the_same_chats_narrow_no_interval_and_stay_in_their_fold(live, first):
    def in_turns(request):
        yield request | {"id": request["id"] + first}
        for turn in range(2, 6):
            yield request | {"id": f"{request['id']}/{turn}", "turn": turn, "prompt": [turn, *request["prompt"][1:]]}

    chats = [list(in_turns(request)) for request in live.requests()]
    trace = simlab.Trace.from_requests(live.header, sum(chats, []))
    once, often = (simlab.compare(one, "confidence:threshold=0.2/0.5", A6000) for one in (live, trace))
    columns = ["speedup", "speedup_ci_low", "speedup_ci_high", "over_static_low"]
    assert np.allclose(once.methods[columns], often.methods[columns])
    (setting,) = in_folds([simlab.parse_policy("disco")], trace, simlab.Options())
    folds = np.array([folds_of(setting).fold_of[key] for key in all_prompt_keys(trace).tolist()]).reshape(-1, 5)
    assert (folds == folds[:, :1]).all() and len(set(folds[:, 0])) == 5
    halves = [{request["id"].split("/")[0] for request in half.requests()} for half in trace.split()]
    assert not halves[0] & halves[1]
    assert len(simlab.Trace.from_requests(live.header, chats[0]).split(0.4)[0]) == 2  # One chat is split by its turns.


def test_the_range_of_fidelity_and_the_95_interval_have_names_of_their_own(usual):
    for table in (usual.methods, usual.sweep):
        exact = table.query("fidelity == 'exact'")
        assert np.allclose(exact[["fidelity_low", "fidelity_high"]].T, exact["speedup"])
        assert (exact["speedup_ci_low"] < exact["speedup"]).all() and (
            exact["speedup"] < exact["speedup_ci_high"]
        ).all()


def test_tuning_never_sees_the_prompts_that_it_scores():
    times = 10 - 9 * np.eye(5)  # each setting is fast on one prompt alone
    totals, chosen = Resampler(5, 0).cross_fit(times)
    assert totals[0] == 50 and (chosen != np.arange(5)).all()
    assert np.array_equal(totals, Resampler(5, 0).cross_fit(times)[0])


@pytest.mark.compiled
def test_intervals_cover_and_no_advantage_is_no_winner():
    options, profile = {"tokens": 48, "depth": 3, "informative": 0.0}, simlab.Profile(draft_ms=3.0, target_ms=10.0)
    cost = np.zeros((49, 4))  # the expected time of independent acceptance, exactly, by tokens left
    for left, k in ((left, k) for left in range(1, 49) for k in (1, 2, 3)):
        drafted = min(k, left - 1)
        odds = [0.6**a * (0.4 if a < drafted else 1) for a in range(drafted + 1)]
        cost[left, k] = 10 + 3 * drafted + sum(p * cost[left - a - 1, k] for a, p in enumerate(odds))
    truth, covered, winners = 480 / cost[48, 1:].min(), 0, 0
    for seed in range(200):
        trace = simlab.synthetic_trace(0.6, requests=20, seed=seed, **options)
        result = simlab.compare(
            trace, ["confidence:threshold=0/0.3/0.9,max=1..3", "product:max=1..3", "oracle:max=1"], profile, seed=seed
        )
        covered += result.methods["speedup_ci_low"][0] <= truth <= result.methods["speedup_ci_high"][0]
        winners += result.winner is not None
    assert 182 <= covered <= 198 and winners <= 6


def test_a_real_advantage_is_found():
    result = simlab.compare(
        simlab.synthetic_trace(0.7, requests=40), "confidence:threshold=0.3/0.6", draft_ms=2, target_ms=10
    )
    assert result.winner == "confidence" and "beats" in result.verdict and "estimated" in result.verdict
    assert 0 < result.methods["headroom_share"][1] < 1


def test_a_groups_interval_is_that_of_its_prompts_alone(live):
    found = simlab.compare(live, "confidence:max=8", A6000).groups.query("family == 'confidence'")
    assert len(found) > 1
    for row in found.itertuples():
        part = live.select(lambda request, group=row.group: request["group"] == group)
        alone = by_family(simlab.compare(part, "confidence:max=8", A6000)).loc["confidence"]
        for column in ("speedup", "mean_speedup", "speedup_ci_low", "speedup_ci_high"):
            assert getattr(row, column) == pytest.approx(alone[column], nan_ok=True)


@pytest.mark.slow
def test_of_settings_with_the_same_rounds_the_first_is_named():
    found = simlab.compare(simlab.load_trace("gpt2-distilgpt2").take([0, 1, 2]), "static", A6000, drafter="suffix")
    static = found.sweep.query("role == 'static'")
    best = static.set_index("policy").loc[by_family(found).loc["static", "policy"]]
    same = static[static["rounds"] == best["rounds"]]  # drafting is free here, and the profile is flat
    assert len(same) > 1 and best["param_k"] == same["param_k"].min()


@pytest.mark.slow
def test_of_methods_that_tie_exactly_the_verdict_names_the_best():
    grid = "threshold=0.3/0.6,max=8/16"
    policies = [f"confidence:{grid}", f"failfast:step=1,{grid}"]  # the same rule twice
    found = simlab.compare(simlab.synthetic_trace(0.7, requests=40), policies, draft_ms=2, target_ms=10)
    assert found.winner == found.best and "within noise of 1 rival" in found.verdict


def test_a_policy_under_a_built_in_name_is_pointed_out(live):
    class Mine(simlab.Policy):
        name = "confidence"

        def limit(self, draft):
            return 2

    assert any(note.code == "namesake" for note in simlab.compare(live, [Mine(), "confidence"], STEEP).notes)


@pytest.mark.slow
def test_a_batch_size_that_was_never_timed_is_marked(live, tmp_path):
    page = simlab.report(live, tmp_path, hardware=STEEP, policies="static:k=1..3", batch_size=32).read_text()
    assert "has not timed a batch of 32" in page and "\\ddag" in (tmp_path / "tables" / "main.tex").read_text()


def test_of_speedups_that_differ_by_rounding_the_first_leads():
    assert fastest_first(np.array([1.0, 2.0, np.nan, 2.0 + 1e-13, 1.5])).tolist() == [1, 3, 4, 0, 2]
    assert fastest_first(np.array([2.0, 2.0 + 1e-6])).tolist() == [1, 0]


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 19, 63, 1998, 1999])
def test_students_t_is_scipys(freedom):
    from scipy.special import stdtrit

    for outside in (0.05, 0.05 / 300):
        assert student_t(freedom, outside) == pytest.approx(stdtrit(freedom, 1 - outside / 2), rel=1e-9)
