"""Several drafters of one target's outputs, each at its own cost."""

import pandas as pd
import pytest
from conftest import A6000, FLAT
from reference import drafter_traces

import simlab
from simlab.traces.trace import in_group

GRID = "static:k=1..4"
COSTS = {"a": 2.0, "b": 1.0, "c": 6.0}  # The most accurate drafter is too dear to win.


@pytest.fixture(scope="module")
def traces():
    return drafter_traces()


def profile(name, costs=COSTS, **fields):
    named = {"name": name.upper(), "target": "t", "drafter": name, "device": "gpu", "target_ms": 10.0}
    return simlab.Profile(
        **named
        | {
            "draft_ms": costs[name],
            "verify_ms": {4: 1.03 * fields.get("target_ms", 10), 17: 1.2 * fields.get("target_ms", 10)},
        }
        | fields
    )


def together(**fields):
    further = {f"org/{name}": {"drafter": f"org/{name}", "draft_ms": COSTS[name]} for name in "bc"}
    return profile("a", method="draft_model", drafters=further, **fields)


def check_costs(table, costs=COSTS):
    for row in table.itertuples():
        assert row.drafter_ms == pytest.approx(row.draft_passes * costs[row.trace])


@pytest.mark.parametrize("hardware", [[profile(name) for name in "cab"], together()])
def test_each_drafter_pays_its_own_cost_and_one_wins(traces, hardware):
    table = simlab.sweep(traces.values(), GRID, hardware)
    check_costs(table)
    assert len(table) == 12 and table["machine"].nunique() == 1 and not table.attrs["notes"]
    winner = table[table["is_best"]]
    assert (winner["trace"].item(), winner["win_over_ar"].item()) == ("b", 1)
    assert winner["speedup"].item() == table["speedup"].max()
    ranked = simlab.rank_drafters(table)
    assert ranked["drafter_name"][0] == "b" and ranked["speedup"].is_monotonic_decreasing and len(ranked) == 3
    for row in ranked.itertuples():
        for group in ("math", "chat"):
            alone = simlab.replay(in_group(traces[row.trace], group), row.policy, profile(row.trace))
            assert getattr(row, f"speedup_in_{group}") == pytest.approx(alone.speedup)


def test_one_profile_gives_any_command_the_traces_own_drafter(traces, tmp_path):
    together().save(path := tmp_path / "all.toml")
    for name, trace in traces.items():
        own = simlab.replay(trace, "static:k=3", profile(name))
        found = simlab.replay(trace, "static:k=3", path)
        assert found.speedup == pytest.approx(own.speedup) and not found.notes
        assert simlab.compare(trace, "static", path).sweep["speedup"][2] == pytest.approx(own.speedup)
        assert simlab.replay(trace, "static:k=3", path, draft_ms=3).summary["drafter_ms"] == 3 * own.summary["drafted"]
    win = simlab.replay(traces["c"], "static:k=1", path, ar_trace=traces["b"]).summary
    assert win["ar_speedup"] == pytest.approx(simlab.sweep(traces["b"], "static:k=1..16", path)["speedup"].max())


def test_a_drafters_name_comes_before_its_method():
    further = {"run2": {"drafter": "run2/last", "draft_ms": 2.0}, "head": {"method": "eagle3", "draft_ms": 3.0}}
    timed = simlab.Profile(target_ms=9, draft_ms=1, drafter="run1/last", method="draft_model", drafters=further)
    asked = [("run1/last", "draft_model"), ("run2/last", "draft_model"), ("other", "draft_model"), ("x", "eagle3")]
    assert [timed.for_drafter(name, method).for_method(method).draft_ms for name, method in asked] == [1, 2, 1, 3]


def test_checkpoints_with_one_folder_name_are_told_apart():
    def recorded(drafter, **fields):
        trace = drafter_traces()["a"]
        return simlab.Trace.from_requests(trace.header.fields() | {"drafter": drafter} | fields, trace.requests())

    for name in ("checkpoint-500", "llama"):
        further = {"large": {"drafter": f"./large/{name}/", "draft_ms": 6.0}}
        both = profile("a", drafter=f"./small/{name}", drafters=further)
        table = simlab.sweep([recorded(f"/runs/{size}/{name}") for size in ("small", "large")], "static:k=1", both)
        assert (table["drafter_ms"] / table["draft_passes"]).tolist() == pytest.approx([2, 6])
    for timed, differs in (("small/final", True), ("elsewhere/large/final", False), ("final", False)):
        notes = simlab.replay(recorded("runs/large/final"), "static:k=1", profile("a", drafter=timed)).notes
        assert any(note.code == "other-models" and "large/final" in note for note in notes) == differs
    precisions = [recorded("org/a", drafter_dtype=dtype) for dtype in ("float32", "bfloat16")]
    assert not simlab.sweep(precisions, GRID, profile("a"))["is_best"].any()


@pytest.mark.parametrize("second", [{"device": "cpu"}, {"target_ms": 40.0}, {"target_ms": 11.0}])
def test_two_machines_have_a_winner_each(traces, second):
    other = {"a": 2.0, "b": 9.0, "c": 0.5}
    hardware = [one for name in "abc" for one in (profile(name), profile(name, other, **second))]
    table = simlab.sweep(traces.values(), GRID, hardware)
    assert len(table) == 24 and sorted(table["trace"][table["is_best"]]) == ["b", "c"]
    for (_, rows), costs in zip(table.groupby("contest"), (COSTS, other), strict=True):
        check_costs(rows, costs)


def test_profiles_that_were_timed_apart_are_still_one_machine(traces):
    hardware = [profile(name, target_ms=ms) for name, ms in zip("abc", (10.0, 10.4, 9.7))]
    assert simlab.sweep(traces.values(), GRID, hardware)["is_best"].sum() == 1
    apart = simlab.sweep(traces.values(), GRID, [*hardware[:2], profile("c", device="cpu")])
    assert apart["is_best"].sum() == 2 and "drafter-untimed" in {note.code for note in apart.attrs["notes"]}


def test_a_cost_that_may_be_another_drafters_is_refused(traces):
    with pytest.raises(simlab.SimlabError, match="No profile times org/c.*simlab profile"):
        simlab.sweep(traces.values(), GRID, [profile("a"), profile("b")])
    with pytest.raises(simlab.SimlabError, match="No profile times org/b"):
        simlab.replay(traces["a"], "static", profile("a"), ar_trace=traces["b"])
    for unnamed in ("abc", "c"):
        hardware = [profile(name, **{"drafter": ""} if name in unnamed else {}) for name in "abc"]
        with pytest.raises(simlab.SimlabError, match="does not say which of these drafters"):
            simlab.sweep(traces.values(), GRID, hardware)


@pytest.mark.parametrize("costs", [FLAT, {"hardware": A6000}, {"hardware": together(), "draft_ms": 1}])
def test_drafters_at_one_cost_are_not_ranked(traces, costs):
    table = simlab.sweep(traces.values(), GRID, **costs)
    assert len(table) == 12 and not table["is_best"].any() and table["win_over_ar"].isna().all()
    assert "shared-cost" in {note.code for note in table.attrs["notes"]}
    assert simlab.rank_drafters(table)["trace"].tolist() == ["a", "b", "c"]


def test_a_trace_that_names_no_drafter_cannot_choose_among_several():
    with pytest.raises(simlab.SimlabError, match="names no drafter"):
        simlab.replay(drafter_traces(drafter=None)["a"], "static", together())


def test_one_trace_may_be_priced_by_any_profile(traces):
    table = simlab.sweep(traces["a"], GRID, [profile(name) for name in "abc"])
    assert table["is_best"].sum() == 3 and [note.subject for note in table.attrs["notes"]] == ["B", "C"]


def test_other_targets_and_other_outputs_are_ranked_apart(traces):
    for other in (drafter_traces(target="org/u")["b"], drafter_traces(seed=1)["b"]):
        table = simlab.sweep([traces["a"], other], GRID, [profile("a"), profile("b", target=other.header.target)])
        check_costs(table)
        assert table["is_best"].sum() == 2 == (table["win_over_ar"] == 1).sum()


def test_a_drafter_with_no_model_stands_once_beside_the_models(traces):
    table = simlab.sweep(traces.values(), GRID, [profile(name) for name in "abc"], drafter=["recorded", "lookup"])
    assert len(simlab.rank_drafters(table)) == 4 and table["is_best"].sum() == 1


def test_the_commands_take_a_folder_and_name_one_winner(run, traces, write, no_figures):
    write("all/prompts.jsonl", [{"prompt": "no trace"}])
    for name, trace in traces.items():
        trace.save(f"all/{name}.parquet")
        profile(name).save(f"{name}.toml")
    flags = ["--policy", GRID, *(word for name in "abc" for word in ("--hardware", f"{name}.toml"))]
    lines = run("sweep", "all", *flags).stdout.splitlines()
    assert lines[0].startswith("The fastest drafter on gpu is b") and sum("math" in line for line in lines) == 1
    assert [line.split()[0] for line in lines[-3:]] == ["b", "c", "a"] and "/round" in lines[-5]
    run("report", "all", *flags, "--out", "r")
    run("report", "r/manifest.json", "--out", "again")
    for folder in ("r", "again"):
        rows = pd.read_csv(f"{folder}/tables/main.csv").query("family == 'static'")
        assert rows[["drafter", "hardware", "is_best"]].to_numpy().tolist() == [[n, n, n == "b"] for n in "abc"]
    alone = run("sweep", "all/b.parquet", "--policy", GRID, "--hardware", "b.toml").stdout
    assert alone.startswith("b on b: speculation pays.\nBest static") and alone.count("/round") == 2
