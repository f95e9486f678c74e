"""The report's figures: what they say is true, and at print size all of it can be read."""

import itertools
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import A6000, LIVE
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from reference import random_requests
from report_cases import cases_of

import simlab
from simlab import plots
from simlab.reporting import diagnostics
from simlab.reporting.diagnostics.rounds import rate_interval
from simlab.reporting.figure_files import Planned, drawn_files
from simlab.reporting.figures import case_figures, overview_figures, plan_figures
from simlab.reporting.plots.layout import fit
from simlab.reporting.plots.style import ONE_COLUMN, boxes, families, literal, paper_style
from simlab.simulation.statistics.resampling import Resampler

HEAD = "smollm2-135m-eagle3"
ODD = r"_a $\nomacro{x$ name that goes on and on and on and on, 100% & more"
GRID = "confidence:threshold=0.2/0.5/0.8,max=4/8"


def by_name(figures):
    return {planned.name: planned for planned in figures}


def drawn(planned):
    """Its axes, as they are printed in one column."""
    with paper_style():
        ax = planned.draw(planned.data, ax=Figure(dpi=150).add_subplot())
        fit(ax, (ONE_COLUMN[0], planned.height or ONE_COLUMN[1]))
        FigureCanvasAgg(ax.figure).draw()
    return ax


def check_readable(planned):
    ax = drawn(planned)
    page, (low, high) = ax.figure.bbox.padded(1), sorted(ax.get_ylim())
    rows = [text for text in ax.get_yticklabels() if low <= text.get_position()[1] <= high]
    for artist in filter(None, (ax.xaxis.label, ax.yaxis.label, ax.get_legend(), *ax.texts, *rows)):
        box = artist.get_window_extent()
        assert not box.width or (page.contains(*box.p0) and page.contains(*box.p1)), (planned.name, artist)
    boxes = [text.get_window_extent().padded(-1) for text in rows]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2)), planned.name
    assert ax.get_position().width > 0.4 and planned.title and planned.caption.endswith("."), planned.name


@pytest.fixture(scope="module")
def usual():
    return simlab.compare("gpt2-distilgpt2", ["failfast", "draft-verify", "confidence", "heuristic"], A6000)


@pytest.fixture(scope="module")
def head():
    return simlab.compare(HEAD, [GRID, "tree"], "h100-vllm-qwen3-32b-eagle3")


@pytest.mark.slow
def test_the_usual_grids_keep_the_released_figures_and_add_none_for_their_caps(usual):
    figures = by_name(plan_figures(usual, diagnostics.job_of(usual)))
    released = """acceptance-along-request acceptance-by-position accepted-lengths calibration confidence-by-threshold
    draft-verify-by-max draft-verify-by-threshold draft-verify-heat-map drafted-lengths easy-raster easy-runs
    failfast-by-step failfast-by-threshold failfast-heat-map heuristic-by-start speedup-by-length speedup-losses
    time-split winners"""
    assert figures.keys() == {*released.split(), "methods", "win-by-request"}
    assert [name for name in figures if figures[name].lead] == ["methods", "speedup-by-length"]
    assert list(figures["acceptance-along-request"].data)[:5] == ["request", "id", "position", "easy", "rate"]


def test_the_headline_has_a_row_and_an_interval_for_each_method(usual):
    ax = plots.methods(usual.methods, Figure().add_subplot())
    ranked = usual.methods.sort_values("speedup", ascending=False, kind="stable")
    assert all(
        text.get_text().startswith(name) for text, name in zip(ax.get_yticklabels(), ranked["family"], strict=True)
    )
    whole, ends = (np.array(lines.get_segments())[:, :, 0] for lines in ax.collections[:2])
    assert np.array_equal(whole, ranked[["speedup_low", "speedup_high"]])
    assert np.array_equal(ends, ranked[["speedup_ci_low", "speedup_ci_high"]]) and (ends[:, 1] > ends[:, 0]).all()


def test_a_band_is_the_interval_of_the_settings_that_are_drawn(usual):
    rows = usual.sweep[usual.sweep["family"] == "confidence"]
    best = rows.loc[rows.groupby("param_threshold")["speedup"].idxmax()]
    (band,) = plots.by_parameter(usual.sweep, "confidence", "threshold", Figure().add_subplot()).collections
    assert set(band.get_paths()[0].vertices[:, 1]) == {*best["speedup_ci_low"], *best["speedup_ci_high"]}


def test_a_rates_interval_covers_when_prompts_differ():
    random, resampler = np.random.default_rng(0), Resampler(30, 0, 300)
    hits = random.binomial(40, random.beta(3, 2, (400, 30)))
    low, high = rate_interval(resampler, hits, np.full_like(hits, 40))
    covered = ((low <= 0.6) & (high >= 0.6)).mean()
    assert 0.92 < covered < 0.98


def test_the_what_if_marks_today_and_prices_no_batch_that_was_not_measured(usual):
    table = diagnostics.winners(usual)
    (today,) = table[table["today"]].itertuples()
    assert (today.drafter_cost, today.batch_size) == (6.1 / 52.6, 1)
    assert today.speedup == pytest.approx(usual.sweep.query("role != 'bound'")["speedup"].max(), rel=0.002)
    batches = table[table["batch_size"] > 1]
    assert set(batches["winner"]) == {"not measured"} and batches["speedup"].isna().all()
    ax = plots.winners(table, Figure().add_subplot())
    assert "0.116\n(today)" in [text.get_text() for text in ax.get_yticklabels()]
    assert not {"none", "no gain"} & {text.get_text() for text in ax.texts}


@pytest.mark.compiled
def test_the_what_if_finds_what_a_full_sweep_does(head):
    specs = head.sweep.query("role != 'bound'")["policy"].tolist()
    for row in diagnostics.winners(head).query("drafter_cost in (0.01, 0.2) and batch_size in (1, 16)").itertuples():
        costs = {"draft_ms": row.drafter_cost * head.profile.target_ms, "batch_size": row.batch_size}
        assert row.speedup == pytest.approx(simlab.sweep(HEAD, specs, head.profile, **costs)["speedup"].max(), rel=0.02)


def test_a_token_that_no_round_can_draft_is_not_hard(head):
    raster = diagnostics.round_statistics(head, diagnostics.job_of(head))["easy_raster"]
    for request in simlab.load_trace(HEAD).requests():
        expected = [
            [at, int(proposal["draft"][0] == request["output"][at])]
            for at, proposal in enumerate(request["proposals"])
            if proposal["draft"]
        ]
        assert raster[raster["id"] == request["id"]][["position", "easy"]].to_numpy().tolist() == expected
    assert (raster["position"].min(), raster["position"].max()) == (1, 94)


def test_the_request_that_is_drawn_follows_the_choice_and_is_typical_by_default(usual):
    for policy in (None, "static", "entropy:threshold=2"):
        spec = usual.methods.set_index("family")["policy"].get(policy or usual.best, policy)
        result, table = simlab.replay(usual.trace, spec, A6000), diagnostics.along_request(usual, policy=policy)
        columns, yields = ["start", "drafted", "accepted"], result.requests.set_index("id")["tokens_per_round"]
        rounds = table.drop_duplicates("round")[columns].to_numpy()
        assert np.array_equal(rounds, result.rounds_of(table["id"][0])[columns])
        assert yields.quantile(0.4) <= yields[table["id"][0]] <= yields.median()
    assert set(diagnostics.along_request(usual, "news-3")["id"]) == {"news-3"}
    with pytest.raises(simlab.SimlabError, match="Did you mean 'confidence'"):
        diagnostics.along_request(usual, policy="confidnce")


def test_a_requests_rates_are_drawn_as_failfast_draws_them():
    trace = simlab.Trace.from_requests({"kind": "lengths"}, [{"id": "a", "accepted": [2, 1, 0, 0, 4, 3, 2, 1, 0]}])
    rounds = simlab.replay(trace, "static:k=4", A6000).rounds
    each, whole = plots.by_round(rounds, Figure().add_subplot(), "rate").lines
    assert each.get_xydata().tolist() == [[2, 0.5], [3, 0], [8, 1]] and whole.get_ydata()[0] == 0.5


@pytest.mark.slow
def test_drafters_stand_side_by_side_and_each_request_has_its_win():
    traces = [{"path": "gpt2-roberta"}, {"path": "gpt2-distilgpt2"}, {"path": HEAD, "policies": "tree", "label": ODD}]
    cases = cases_of(*traces, hardware=A6000, policies=GRID)
    (overview,) = overview_figures(cases)
    assert overview.data["role"].tolist() == ["static", "dynamic"] * 2 + ["static", "tree"]
    assert overview.data["speedup"].iloc[-1] == cases[2].comparison.methods.set_index("family")["speedup"]["tree"]
    check_readable(overview)
    wins = by_name(case_figures(cases[0], cases))["win-by-request"]
    for policy, rows in wins.data.groupby("policy"):
        expected = simlab.replay("gpt2-roberta", policy, A6000, ar_trace="gpt2-distilgpt2").requests
        assert rows["id"].tolist() == expected["id"].tolist() and np.allclose(
            rows["win_over_ar"], expected["win_over_ar"]
        )
    assert wins.lead and "win-by-request" not in by_name(case_figures(cases[2], cases))
    assert not list(overview_figures(cases[:1]))


@pytest.mark.slow
def test_load_curves_are_drawn_where_they_are_asked_for():
    profile = "a100-vllm-llama3.1-8b-eagle3"
    (case,) = cases_of(HEAD, hardware=profile, policies=GRID, concurrency=[1, 16], show_request="editing-2")
    figures = [planned for planned in case_figures(case, [case]) if planned.lead]
    names = ["methods", "speedup-by-length", "acceptance-along-request", "latency-by-concurrency"]
    assert [planned.name for planned in figures] == [*names, "speedup-by-concurrency"]
    assert {note.code for note in figures[-1].data.attrs["notes"]} <= {note.code for note in case.notes}
    row = figures[-1].data.iloc[-1]
    assert row["speedup"] == simlab.sweep_load(HEAD, row["policy"], profile, concurrency=16)["speedup"].iloc[-1] != 1
    for planned in figures[-2:]:
        check_readable(planned)


class AVeryLongNameOfAPolicyThatGoesOnAndOn(simlab.Policy):
    max = 4
    a_rather_long_name_of_a_parameter = simlab.param(0.5, "a threshold")

    def stop(self, draft):
        return draft.confidence < self.a_rather_long_name_of_a_parameter


def test_one_request_with_long_and_odd_names_fits_a_column():
    header, requests = random_requests(0, count=1)
    trace = simlab.Trace.from_requests(header, [requests[0] | {"id": ODD}], "t")
    policies = [AVeryLongNameOfAPolicyThatGoesOnAndOn(a_rather_long_name_of_a_parameter=x) for x in (0.2, 0.6)]
    (case,) = cases_of(trace, hardware=A6000, policies=policies, compiled=False)
    for planned in case_figures(case, [case]):
        check_readable(planned)
        assert "95%" not in planned.caption


@pytest.mark.slow
def test_a_head_with_trees_fits_a_column_and_its_csv_files_draw_again(head, tmp_path):
    for planned in plan_figures(head, diagnostics.job_of(head)):
        simlab.write_csv(planned.data, tmp_path / "data.csv")
        check_readable(planned._replace(data=pd.read_csv(tmp_path / "data.csv")))


def test_the_tables_of_earlier_reports_still_draw():
    old = pd.DataFrame({"id": "a", "position": [0, 1], "easy": [1, 0], "rate": 0.5})
    assert plots.along_request(old, Figure().add_subplot()).lines[0].get_ydata().tolist() == [0.5, 0.5]
    old = pd.DataFrame(
        {"drafter_cost": [0.1], "batch_size": 1, "winner": "static", "policy": "static:k=2", "speedup": 2}
    )
    assert plots.winners(old, Figure().add_subplot()).texts[0].get_text().startswith("static, k=2: 2.00")


def test_a_parameters_text_is_never_mathematics():
    table = simlab.sweep(LIVE, "static:k=1/2", A6000).assign(param_k=[ODD, "$x^$"])
    ax = plots.by_parameter(table, "static", "k", Figure().add_subplot())
    FigureCanvasAgg(ax.figure).draw()
    assert {text.get_text() for text in ax.get_xticklabels()} == {literal(ODD), r"\$x^\$"}


def with_id(name, tokens=2):
    data = pd.DataFrame({"id": name, "position": range(tokens), "easy": 1, "rate": 0.5})
    return Planned("along", "", data, plots.along_request)


def test_a_character_that_no_font_has_is_given_by_its_code():
    with pytest.warns(simlab.SimlabWarning, match="No installed font"):
        assert drawn(with_id("a\U00013000")).get_xlabel().endswith("a[U+13000]")


@pytest.mark.slow
@pytest.mark.parametrize("text", ["漢字", "汉语", "かな", "한국어"])
def test_chinese_japanese_and_korean_are_never_boxes(text):
    """matplotlib warns of each glyph that it lacks, and embeds its font of boxes."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        pdf = drawn_files(with_id(text))["-1col.pdf"]
    assert b"LastResort" not in pdf and not [one for one in caught if "Glyph" in str(one.message)]
    has_font = not [one for one in caught if one.category is simlab.SimlabWarning]
    assert len(set(re.findall(rb"/BaseFont /\w+\+(\S+)", pdf))) == 1 + has_font
    if text == "漢字" and "Droid Sans Fallback" in font_manager.get_font_names():
        assert has_font and len(families()) > 2


def test_no_machines_name_is_cut_from_the_cases_side_by_side(live):
    names = [f"a-machine-with-a-rather-long-name-{end}-and-then-some-more-words-behind-it" for end in ("one", "two")]
    profiles = [simlab.Profile(name=name, draft_ms=1, target_ms=ms) for name, ms in zip(names, (9, 20))]
    (overview,) = overview_figures(cases_of(live, hardware=profiles, policies="static"))
    check_readable(overview)
    texts = drawn(overview).texts
    assert all(name in "".join(text.get_text() for text in texts) for name in names)
    boxes = [text.get_window_extent().padded(-1) for text in texts]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


@pytest.mark.slow
def test_only_the_start_of_a_long_output_is_drawn():
    (case,) = cases_of(simlab.synthetic_trace(0.6, requests=1, tokens=5000), hardware=A6000, policies="static")
    planned = by_name(case_figures(case, [case]))["acceptance-along-request"]
    assert (
        len(planned.data) == 5000 and 1000 <= drawn(planned).get_xlim()[1] < 1100 and "first 1,000" in planned.caption
    )


@pytest.mark.parametrize("count", [0, 1, 200, 450])
def test_boxes_that_share_a_path_are_each_drawn_in_their_place(count):
    heights, figure = np.random.default_rng(count).integers(1, 20, count), Figure((5, 0.2), dpi=100)
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, 500), ylim=(0, 20), frameon=False, xticks=[], yticks=[])
    boxes(ax, np.arange(count), 1, 0, heights, facecolor="black", linewidth=0)
    (canvas := FigureCanvasAgg(figure)).draw()
    dark = (np.asarray(canvas.buffer_rgba())[..., 0] < 128).sum(0)
    assert dark.tolist() == [*heights, *[0] * (500 - count)]


@pytest.mark.parametrize(
    ("doubt", "ends"),
    [
        ({"spread": {"target": 0.1}}, (28.5, 31.5)),
        # Its rise of 10 ms may be half or twice that, and a round may differ from a pass by 5% of a step.
        ({"spread": {"curve": 1.0}, "verify_estimated": True}, (24, 41)),
    ],
)
def test_a_verify_curve_shows_its_range_and_says_if_it_is_estimated(doubt, ends):
    profile = simlab.Profile(target_ms=20.0, verify_ms={2: 22.0, 5: 30.0}, **doubt)
    ax = plots.verify_curve(profile, Figure().add_subplot())
    assert ax.collections[0].get_segments()[-1][:, 1] == pytest.approx(ends)
    assert ("estimated" in ax.get_ylabel()) == profile.verify_estimated
