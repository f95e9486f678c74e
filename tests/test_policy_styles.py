"""Policies as people write them: with helpers, dataclasses, mixins, arrays and a `fit` of their own."""

import dataclasses
import json
import math
import subprocess
import sys
import types
import warnings
from collections import Counter, defaultdict
from enum import IntEnum

import numpy as np
import pandas as pd
import pytest
from both_paths import both, same
from conftest import A6000, LIVE, rounds_of

import simlab
from simlab.policies.builtin.confidence import Confidence
from simlab.policies.traits import traits
from simlab.policies.user import exact


class Plain(simlab.Policy):
    max, threshold = 20, 0.4

    def stop(self, draft):
        return draft.confidence < self.threshold


def slowly(trace, policy, **options):
    return simlab.replay(trace, policy, A6000, compiled=False, **options)


@pytest.mark.compiled
def test_methods_for_the_users_own_program_are_no_misnamed_hooks(live):
    class Tooled(Plain):
        def set_limit(self, tokens):
            self.max = tokens

        def update_threshold(self, value):
            self.threshold = value

        def preset(self):
            self.threshold = 0.5

        def features(self, draft):
            return [draft.confidence]

    with pytest.warns(simlab.SimlabWarning, match="nothing calls it") as said:
        assert same(slowly(live, Tooled), live, "confidence", A6000)
    assert all("features" in str(item.message) for item in said if "nothing calls" in str(item.message))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def get_limit(self, d): return d.accepted", "mean 'limit'"),
        ("def observe(self, draft): self.threshold = 0.5", "mean 'update'"),
        ("def on_reset(self): self.threshold = 0.5", "mean 'reset'"),
        ("async def update(self, draft): pass", "would never run"),
        ("def update(self, draft): yield", "would never run"),
    ],
)
def test_a_hook_that_would_not_run_is_refused_beside_others(method, message):
    scope = {"Plain": Plain}
    exec(f"class Wrong(Plain):\n    {method}", scope)
    with pytest.raises(simlab.SimlabError, match=message):
        simlab.parse_policy(scope["Wrong"])


@pytest.mark.compiled
def test_a_subclass_may_override_a_default_with_any_number_or_array(live):
    class Tuned(Confidence):
        max, threshold = np.int64(3), np.float32(0.25)

    class Ladder(simlab.Policy):
        max, scale, steps, seen = 4, 1, simlab.param([1.0, 2.0]), simlab.memory({})

    class Other(Ladder):
        scale, steps, seen = 0.5, np.array([3, 4, 5]), {1: 2}

    assert same(slowly(live, Tuned), live, "confidence:threshold=0.25,max=3", A6000)
    assert Other().spec == "Other:max=4,scale=0.5,steps=3;4;5"


@pytest.mark.compiled
def test_a_constructor_of_ones_own_is_given_numbers(live):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Plain):
        threshold: float = 0.4

    @dataclasses.dataclass
    class Described(Plain):
        threshold: float = simlab.param(0.25, "least confidence")

    class ByHand(Plain):
        def __init__(self, max=20):
            self.max, self.percent = max, 25

        percent = property(lambda self: self.threshold * 100, lambda self, n: setattr(self, "threshold", n / 100))

    settings = [simlab.grid(Frozen, threshold="0.25"), Described, simlab.grid(ByHand, max="20")]
    table = simlab.sweep(live, [*settings, "confidence:threshold=0.25"], A6000, compiled=False)
    assert len(table) == 4 and table["speedup"].nunique() == 1


class Mode(IntEnum):
    CAUTIOUS = 1


ROWS = [[1, 2], [3, 4]]


@pytest.mark.compiled
def test_slices_tuples_and_reductions_compile(live):
    class Windowed(simlab.Policy):
        mode, seen = Mode.CAUTIOUS, simlab.buffer()

        def limit(self, draft):
            lengths = (2, 4, 6)[min(draft.accepted, 2)] + ROWS[draft.start % 2][1] + (1 << draft.start % 4)
            return lengths + np.argmin(draft.round_ms[1:9]) + (self.mode == Mode.CAUTIOUS) + (draft.start >> 5)

        def stop(self, draft):
            self.seen[draft.length - 1] = draft.confidence
            for floor in (0.05, 0.1):
                if math.isnan(draft.confidence) or min(self.seen[: draft.length]) < floor:
                    return True
            return (draft.token in (28, 30, 198)) or math.log(self.seen[: draft.length].mean(), 2) < -1

    assert both(live, Windowed, compiles=True).rounds["drafted"].nunique() > 8


def test_reductions_are_numpys():
    draw = np.random.default_rng(0)
    for size in range(1, 129):
        values = draw.normal(size=size).round(size % 17)
        assert exact.total(values) == pytest.approx(values.sum(), rel=1e-13, abs=1e-13)
        assert (exact.place_of(values, 1), exact.extreme(values, -1)) == (values.argmin(), values.max())


def test_a_list_does_not_pass_for_an_array(live):
    class Listed(simlab.Policy):
        lengths = [1, 2]

        def limit(self, draft):
            return self.lengths.sum()

    with pytest.raises(simlab.SimlabError, match="no attribute 'sum'"):
        simlab.replay(live, Listed, A6000)


@pytest.mark.compiled
def test_a_policy_in_python_dash_c_can_be_compiled():
    script = """import simlab
from simlab.policies.traits import traits
class P(simlab.Policy):
    def limit(self, draft):
        return 3
print(bool(traits(P()).program))"""
    assert subprocess.check_output([sys.executable, "-c", script, "more"], text=True).strip() == "True"


def test_a_grid_shares_one_copy_of_a_table():
    from simlab.policies.traits import prepared

    class Tabled(Plain):
        table = np.ones(1000)

        def limit(self, draft):
            return self.table[draft.start]

    one, other = (traits(policy).program.constants["table"] for policy in prepared(simlab.grid(Tabled, max="1..2")))
    assert one is other is not Tabled.table


def test_a_hook_that_keeps_a_record_sees_each_round_once(live):
    rows, by_length, counts = [], defaultdict(list), Counter()

    class Records(Plain):
        def update(self, draft):
            rows.append(draft.accepted)
            by_length[draft.length].append(draft.accepted)
            counts[draft.accepted] += 1

    accepted = simlab.replay(live, Records, A6000).rounds["accepted"].tolist()
    assert rows == accepted and counts == Counter(accepted) and sum(map(len, by_length.values())) == len(rows)


@pytest.mark.compiled
def test_the_seed_fixes_a_generator_in_memory_or_in_another_module(live):
    helpers = types.ModuleType("helpers")

    def lengths():
        helpers.generator = np.random.default_rng()

        class Draws(simlab.Policy):
            generator = simlab.memory(np.random.default_rng())

            def limit(self, draft):
                return self.generator.integers(4) + helpers.generator.integers(4)

        return rounds_of(slowly(live, Draws))

    assert lengths() == lengths()


@pytest.mark.compiled
def test_the_seed_fixes_torchs_random_numbers(live):
    torch = pytest.importorskip("torch")

    class Draws(simlab.Policy):
        def limit(self, draft):
            return 8 * torch.rand(1).item()

    before = torch.get_rng_state()
    first, again, other = (rounds_of(slowly(live, Draws, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(before, torch.get_rng_state())


@pytest.mark.compiled
def test_a_fit_for_other_data_is_left_alone(live):
    class Median(Plain):
        def fit(self, confidences):
            self.threshold = sorted(confidences)[1] + 0

    class Static(Plain):
        @staticmethod
        def fit(one, other):
            return one + other

    result = slowly(live, Median)
    assert same(result, live, "confidence", A6000) and any("unfitted" in note for note in result.notes)
    assert Static().fit(1, 2) == 3


class Remembers:
    known = {}

    def fit(self, tokens, least=0):
        self.known.update(tokens.groupby(["context", "start"])["accepted"].sum())

    def limit(self, draft):
        return self.known.get((draft.context, draft.start), 3)


@pytest.mark.compiled
def test_a_mixins_fit_is_noted_and_may_have_options(live):
    class Mixed(Remembers, simlab.Policy):
        pass

    fitted, honest = Mixed(), slowly(live, Mixed)
    fitted.fit(simlab.drafted_tokens(live))
    assert any("fitted 5 times" in note for note in honest.notes)
    assert any("8 of these 8 prompts" in note for note in slowly(live, fitted).notes)
    table = simlab.compare(live, fitted, A6000, compiled=False).sweep
    assert table.set_index("policy")["speedup"]["Mixed"] == pytest.approx(honest.speedup)


@pytest.mark.compiled
def test_a_fit_may_return_a_new_policy(live):
    class Returns(Plain):
        def fit(self, tokens):
            return Returns(threshold=0.25)

    assert same(slowly(live, Returns), live, "confidence:threshold=0.25", A6000)


@pytest.mark.compiled
def test_a_fit_that_would_be_shared_or_lost_is_refused(live):
    helpers, known = types.ModuleType("helpers"), defaultdict(lambda: 3)
    helpers.table = np.zeros(1)

    class InModule(simlab.Policy):
        def fit(self, tokens):
            helpers.table[0] = len(tokens)

        def limit(self, draft):
            return helpers.table[0] % 5

    class Unpicklable(simlab.Policy):
        def fit(self, tokens):
            known.update(tokens.groupby("context")["accepted"].sum())

        def limit(self, draft):
            return known[draft.context]

    class Lost(Plain):
        rate = simlab.state(0.0)

        def fit(self, tokens):
            self.rate = tokens["accepted"].mean()

    for policy, message in ((InModule, "'helpers.table'"), (Unpicklable, "'known'"), (Lost, "would be lost")):
        policy().fit(simlab.drafted_tokens(live))  # so the fits in folds find nothing new to put in the dict
        with pytest.raises(simlab.SimlabError, match=message):
            slowly(live, policy)


def test_two_fits_of_one_policy_are_not_taken_for_one(live):
    class Opaque(Plain):
        def fit(self, tokens):
            self.model = np.resize(tokens["confidence"], 2000)

    with pytest.raises(simlab.SimlabError, match="Two different policies"):
        simlab.sweep(live, [simlab.fit(part, Opaque) for part in live.split()], A6000)


FITTED = """import simlab
class Cut(simlab.Policy):
    name, max, threshold = "cut", 8, simlab.param(0.5, fitted=True)
    def fit(self, tokens):
        self.threshold = tokens["confidence"].median()
    def stop(self, draft):
        return draft.confidence < self.threshold
class Hidden(Cut):
    def fit(self, tokens):
        self.threshold, self.model = 0.25, [1]
"""


def test_fit_prints_a_spec_that_makes_the_same_policy(run, write):
    path = write("my.py", FITTED)
    spec = run("fit", LIVE, "--policy", f"{path}:Cut:max=6").stdout.strip()
    assert simlab.parse_policy(spec).values == {
        "max": 6,
        "threshold": simlab.drafted_tokens(LIVE)["confidence"].median(),
    }
    assert "cannot hold" in run.error("fit", LIVE, "--policy", f"{path}:Hidden")


@pytest.mark.slow
def test_a_manifest_makes_a_shuffled_report_of_a_refitted_policy_again(tmp_path, no_figures):
    with warnings.catch_warnings(action="ignore"):
        policies = [simlab.fit(LIVE, "disco"), "bandit"]
        simlab.report(LIVE, tmp_path / "a", hardware=A6000, policies=policies, shuffle=True, seed=3)
        simlab.report(tmp_path / "a" / "manifest.json", tmp_path / "b")
    assert '"weights"' not in json.dumps(json.loads((tmp_path / "a" / "manifest.json").read_text()))
    first, again = (pd.read_csv(next(tmp_path.glob(f"{name}/*/sweep.csv"))) for name in "ab")
    assert first.equals(again)


@pytest.mark.compiled
def test_the_tokens_of_a_lookup_have_their_drafts_match_length(run, live):
    seen = []

    class Watches(simlab.Policy):
        max = 16

        def stop(self, draft):
            seen.append([draft.start, draft.token, draft.match_length])

    slowly(live, Watches, drafter="lookup")
    run("tokens", LIVE, "--drafter", "lookup", "--out", "tokens.parquet")
    assert pd.read_parquet("tokens.parquet")[["start", "token", "match_length"]].to_numpy().tolist() == seen != []


@pytest.mark.compiled
@pytest.mark.parametrize("method", ["__init__(self)", "reset(self)", "fit(self, tokens)"])
def test_a_file_that_a_policy_reads_is_no_output(run, write, method):
    data = write("weights.csv", "3")
    path = write("my.py", f"import simlab\nclass P(simlab.Policy):\n    max = 3\n    def {method}:\n        open({str(data)!r}).close()\n")  # fmt: skip
    assert "would be lost" in run.error(
        "sweep", LIVE, "--policy", path, "--hardware", A6000, "--interpreted", "--out", data
    )
    assert data.read_text() == "3"
