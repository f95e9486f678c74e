import csv
import json
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from conftest import A6000, DATA, LIVE, program
from matplotlib.figure import Figure
from reference import random_requests
from report_cases import cases_of

import simlab
from simlab.core.notes import Note
from simlab.reporting.answers import rankings
from simlab.reporting.cells import Cell, Table, to_latex
from simlab.reporting.tables import case_tables, main_table, methods_table

NASTY = "=1+1 </script><script>alert(1)</script> 5% a_b & $x^$ \\ {é} 漢"
GRIDS = ["confidence:threshold=0.2/0.5,max=4/8", "heuristic:start=1"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    header, requests = random_requests(0, count=10)
    for index, request in enumerate(requests):
        request |= {
            "id": f"{NASTY}{index}",
            "group": ["[plain]", NASTY][index % 2],
            "text": [NASTY] * len(request["output"]),
        }
    simlab.Trace.from_requests(header | {"target": NASTY, "token_text": dict.fromkeys(range(6), "<b>")}, requests).save(
        folder / "t.parquet"
    )
    (folder / "p.toml").write_text("draft_ms = 1\ntarget_ms = 10\n[verify_ms]\n8 = 14\n")
    (folder / "e.toml").write_text(
        f"title = {json.dumps(NASTY)}\npolicies = {json.dumps(GRIDS)}\nhardware = '{A6000}'\n"
        f"[[traces]]\npath = 't.parquet'\ndataset = {json.dumps(NASTY)}\nhardware = 'p.toml'\n"
        f"[[traces]]\npath = '{LIVE}'\nschedule = 'async'\npolicies = 'static:k=2'\n"
    )
    return simlab.report(folder / "e.toml", folder / "out", full=True).parent


@pytest.mark.slow
def test_the_tables_compile_and_keep_their_text(report, tmp_path):
    tables = sorted(report.rglob("*.tex"))
    body = "\n\n".join(rf"\resizebox{{\linewidth}}{{!}}{{\input{{{path}}}}}" for path in tables)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    subprocess.run(
        [program("pdflatex"), "-halt-on-error", "-interaction=batchmode", "paper.tex"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    text = subprocess.check_output([program("pdftotext"), "-raw", tmp_path / "paper.pdf", "-"], text=True).replace(
        " ", ""
    )
    assert len(tables) == 8 and all(part in text for part in ("<script>alert(1)", "5%", "&$x", "[plain]"))


def test_figures_are_vector_with_embedded_fonts_and_their_data(report):
    narrow = sorted(report.rglob("*-1col.pdf"))
    names = {path.name.removesuffix("-1col.pdf") for path in narrow}
    assert names >= {
        "speedup-by-length",
        "confidence-heat-map",
        "time-split",
        "winners",
        "calibration",
        "easy-raster",
        "timeline",
    }
    for path in narrow:
        assert path.with_name(path.name.replace("-1col.pdf", ".csv")).exists()
        for data, points in (
            (path.read_bytes(), b"237.6"),
            (path.with_name(path.name.replace("1col", "2col")).read_bytes(), b"496.8"),
        ):
            assert b"/FontFile2" in data and b"/Type3" not in data and b"/Subtype /Image" not in data
            assert re.search(rb"/MediaBox \[ 0 0 (\S+)", data)[1] == points


def test_no_csv_cell_is_a_formula(report):
    cells = [
        cell for path in report.rglob("*.csv") for row in csv.reader(path.read_text().splitlines()) for cell in row
    ]
    assert f"'{NASTY}" in cells and not any(cell.startswith("=") for cell in cells)


def test_the_manifest_makes_the_same_report(report, tmp_path, run):
    run("report", report / "manifest.json", "--out", "again")
    for path in (path for path in report.rglob("*") if path.is_file() and path.name != "manifest.json"):
        assert (tmp_path / "again" / path.relative_to(report)).read_bytes() == path.read_bytes(), path
    manifest = json.loads((report / "manifest.json").read_text())
    manifest["inputs"] = dict.fromkeys(manifest["inputs"], "0")
    (report.parent / "changed").mkdir()
    (report.parent / "changed" / "m.json").write_text(json.dumps(manifest))
    assert "has changed" in run.error("report", report.parent / "changed" / "m.json", "--out", "third")


def test_a_wrong_experiment_names_its_cause(run, write):
    assert "Did you mean 'hardware'" in run.error(
        "report", write("e.toml", f"traces = '{LIVE}'\nhardwear = 'x'"), "--out", "o"
    )


def test_plots_take_and_return_axes(live):
    ax = Figure().add_subplot()
    table = simlab.sweep(live, "static:k=1..4", A6000)
    assert simlab.plots.by_parameter(table, "static", "k", ax) is ax
    assert ax.lines[0].get_ydata().tolist() == table["speedup"].tolist()


def test_show_prints_the_whole_output(run):
    request = next(simlab.load_trace("smollm2-1.7b-135m").requests())
    spans = simlab.trajectory("smollm2-1.7b-135m", "static:k=4")
    assert "".join(span.text for span in spans if span.kind != "rejected") == "".join(request["text"])
    assert "[-" in run("show", "smollm2-1.7b-135m", "--request", "chat-1").stdout


def printed(table, folder, packages="booktabs,graphicx"):
    """The table's text as pdflatex sets it in a paper's column. It must fit."""
    (folder / "table.tex").write_text(to_latex(table))
    body = r"\begin{table}\centering\input{table}\caption{Ours}\end{table}"
    (folder / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    )
    log = subprocess.check_output([program("pdflatex"), "-halt-on-error", "paper.tex"], cwd=folder, text=True)
    assert "Overfull" not in log
    return " ".join(
        subprocess.check_output([program("pdftotext"), "-raw", folder / "paper.pdf", "-"], text=True).split()
    )


def test_the_latex_has_intervals_tokens_per_round_and_its_caveats(live, tmp_path):
    (case,) = cases_of(live, hardware=A6000, policies=["confidence", "product:threshold=0.3"])
    row, text = case.comparison.methods.iloc[1], printed(main_table([case]), tmp_path, "booktabs")
    assert f"[{row.speedup_ci_low:.2f}, {row.speedup_ci_high:.2f}]" in text
    assert f"{simlab.replay(live, row.policy, A6000).summary['tokens_per_round']:.2f} {19 * 9}" in text
    for words in (text, *(printed(table, tmp_path) for table in case_tables(case)[:2])):
        assert "predict neither pair" in words and "has not timed" in words and "one setting, untuned" in words
        assert "simlab profile" not in words and "exact" not in words


def test_runs_of_hyphens_and_quotes_stay_as_they_are(tmp_path):
    text = printed(Table("t", "Runs.", ["Name"], [[Cell("a--b---c----d''e")]], pd.DataFrame()), tmp_path)
    assert "a--b---c----d\N{RIGHT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}e" in text


@pytest.mark.parametrize(
    ("name", "cause"),
    [("confidnce", "Did you mean 'confidence'"), ("static:kk=2", "Did you mean 'k'"), ("tree", "cannot answer")],
)
def test_a_wrong_policy_to_show_is_refused_before_any_comparison(run, monkeypatch, name, cause):
    monkeypatch.setattr("simlab.reporting.cases.comparison_of", lambda *_: pytest.fail("it compared"))
    assert cause in run.error("report", LIVE, "--hardware", A6000, "--show-policy", name, "--out", "r")


def test_a_trace_that_is_just_called_trace_goes_by_its_models(live):
    (case,) = cases_of(live, hardware=A6000, policies="static")
    assert case.title == f"SmolLM2-360M-Instruct with SmolLM2-135M-Instruct on {A6000}"
    assert case.slug == f"1-trace-on-{A6000}"


def test_a_caveat_of_one_case_names_it_in_the_main_table(live):
    made_up = simlab.synthetic_trace(0.6, requests=4, tokens=20)
    notes = main_table(cases_of(live, made_up, draft_ms=1, target_ms=9, policies="static")).notes
    assert notes[0].startswith("For synthetic on ") and "This trace is synthetic" in notes[0]


@pytest.mark.slow
def test_bold_is_only_for_a_lead_over_every_other_method_beyond_noise():
    trace, times = simlab.synthetic_trace(0.7, requests=40), {"draft_ms": 2, "target_ms": 10}
    grid = "threshold=0.3/0.6,max=8/16"
    alone = cases_of(trace, policies=f"confidence:{grid}", **times)
    tied = cases_of(trace, policies=[f"confidence:{grid}", f"failfast:step=1,{grid}"], **times)  # the same rule twice
    for table in (main_table(alone), methods_table(alone[0])):
        (bold,) = (row for row in table.rows if any(cell.bold for cell in row))
        assert any(cell.text.startswith("confidence") for cell in bold) and "Bold" in table.key
    for table in (main_table(tied), methods_table(tied[0])):
        assert "textbf" not in to_latex(table)
        assert sum("\N{ALMOST EQUAL TO}" in cell.text for row in table.rows for cell in row) == 2


@pytest.mark.parametrize("names", [("strong", "weak"), ("same", "same")])
def test_no_result_stands_under_another_traces_name(live, names):
    header, requests = live.header.fields() | {"drafter": None, "prompts": None}, list(live.requests())
    wrong = [{key: request[key] for key in ("id", "prompt", "output")} for request in requests]
    wrong = [request | {"draft": [token + 1 for token in request["output"]]} for request in wrong]
    traces = [simlab.Trace.from_requests(header, own, name) for own, name in zip((requests, wrong), names)]
    cases = cases_of(*traces, hardware=A6000, policies="static")
    table, (ranking,) = main_table(cases), rankings(cases)
    assert table.head[2] == "Shared prompts" and len({case.title for case in cases}) == 2
    speedups = {row[1].text: row[2].value for row in table.rows}
    assert speedups[f"static, {cases[0].drafter}"] > 2 > 1 > speedups[f"static, {cases[1].drafter}"]
    assert ranking.best.case is cases[0] and cases[1].drafter.startswith(names[1])
    assert not ranking.is_ranked and not ranking.is_clear  # They are priced at one cost.


def test_traces_of_one_name_and_other_prompts_have_their_own_columns():
    traces = [simlab.synthetic_trace(0.6, requests=3, tokens=20, seed=seed) for seed in (1, 2)]
    cases = cases_of(*traces, draft_ms=1, target_ms=9, policies="static")
    assert [case.dataset for case in cases] == ["synthetic #1", "synthetic #2"]


BARRED = """import pathlib, simlab, pyarrow.csv
HERE = pathlib.Path(__file__).parent
{top}
class Barred(simlab.Policy):
    max = 8
    def stop(self, draft):
        return draft.confidence < {bar}
"""
READ = "float((HERE / 'bar.txt').read_text())"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "bar", "changed", "cause"),
    [
        (f"BAR = {READ}", "BAR", "bar.txt", "bar.txt has changed"),
        (f"import functools\nbar = functools.cache(lambda: {READ})", "bar()", "bar.txt", "bar.txt has changed"),
        ("from barred_helper import BAR", "BAR", "barred_helper.py", "barred_helper.py has changed"),
        ("BAR = float(pyarrow.OSFile(str(HERE / 'bar.txt')).read())", "BAR", "bar.txt", "'Barred' averaged"),
    ],
    ids=["on loading", "in a hook", "a module", "outside Python"],
)
def test_the_manifest_covers_what_a_policy_reads(run, write, no_figures, top, bar, changed, cause):
    write("mine/barred.py", BARRED.format(top=top, bar=bar))
    text = "BAR = {}\n" if changed.endswith(".py") else "{}\n"
    write(f"mine/{changed}", text.format(0.2))
    run("report", LIVE, "--policy", "mine/barred.py", "--hardware", A6000, "--out", "a")
    inputs = json.loads(Path("a/manifest.json").read_text())["inputs"]
    assert {Path(name).name for name in inputs} <= {"trace.jsonl", "barred.py", changed}
    run("report", "a/manifest.json", "--run-code", "--out", "b")
    write(f"mine/{changed}", text.format(0.9))
    assert cause in run.error("report", "a/manifest.json", "--run-code", "--out", "c")


@pytest.mark.slow
def test_a_manifest_keeps_bare_names_and_the_usual_policies(run, no_figures):
    policies = [simlab.policies.BUILT_IN["heuristic"], "static:k=2"]
    simlab.load_trace(LIVE).take([0, 1, 2]).save("t.parquet")
    simlab.report("t.parquet", "a", hardware=A6000, policies=policies, drafter="lookup", with_usual=True)
    run("report", "a/manifest.json", "--out", "b")
    first, again = (pd.read_csv(f"{name}/tables/main.csv") for name in "ab")
    assert first.equals(again) and {"heuristic", "gammatune"} < set(first["family"])


def with_old_range(table):
    """The releases' range was the interval over prompts alone."""
    return table.assign(speedup_low=table["speedup_ci_low"], speedup_high=table["speedup_ci_high"])


@pytest.mark.slow
def test_a_released_manifest_makes_its_report_with_all_its_columns(run, no_figures):
    released = DATA / "report-0.1.0"
    run("report", released / "manifest.json", "--out", "r")
    before, now = pd.read_csv(released / "main.csv"), pd.read_csv("r/tables/main.csv")
    pd.testing.assert_frame_equal(with_old_range(now).iloc[:, : len(before.columns)], before, rtol=1e-5)
    for name, columns in json.loads((released / "columns.json").read_text()).items():
        assert set(columns.split(",")) <= set(pd.read_csv(f"r/{name}"))
    assert json.loads(Path("r/manifest.json").read_text())["experiment"]["full"]
    assert "was not tuned for `confidence'" in Path("r/tables/main.tex").read_text()


@pytest.mark.slow
def test_a_stored_manifest_of_format_2_makes_its_report(run, no_figures):
    stored = DATA / "report-format-2"
    assert json.loads((stored / "manifest.json").read_text())["simlab_report"] == 2
    experiment = simlab.load_experiment(stored / "manifest.json")
    assert (experiment.seed, experiment.traces[0].show_policy, experiment.traces[1].concurrency) == (3, "Every", [1, 4])
    assert experiment.full
    run("report", stored / "manifest.json", "--run-code", "--out", "r")
    before = pd.read_csv(stored / "main.csv")
    pd.testing.assert_frame_equal(with_old_range(pd.read_csv("r/tables/main.csv"))[before.columns], before, rtol=1e-5)


@pytest.mark.parametrize("targets", ["aa", "ab"])
def test_other_outputs_and_other_targets_are_ranked_apart(targets):
    traces = []
    for seed, target in enumerate(targets):
        header, requests = random_requests(seed)
        requests = [request | {"prompt": [1, number]} for number, request in enumerate(requests)]
        traces.append(simlab.Trace.from_requests(header | {"target": target}, requests, f"trace-{seed}"))
    cases = cases_of(*traces, draft_ms=1, target_ms=9, policies="static")
    assert len({(case.target, case.dataset) for case in cases}) == 2 == main_table(cases).data["is_best"].sum()


def test_one_prompt_is_not_said_to_be_held_out(live):
    cases = cases_of(live.take([0]), hardware=A6000, policies="static")
    for table in (main_table(cases), methods_table(cases[0])):
        assert "nothing is held out" in table.caption and "four fifths" not in table.caption


@pytest.mark.slow
def test_a_stored_manifest_of_format_3_makes_its_report(run, no_figures):
    stored = DATA / "report-format-3"
    assert json.loads((stored / "manifest.json").read_text())["simlab_report"] == 3
    assert not simlab.load_experiment(stored / "manifest.json").full
    run("report", stored / "manifest.json", "--out", "r")
    before = pd.read_csv(stored / "main.csv")
    pd.testing.assert_frame_equal(pd.read_csv("r/tables/main.csv")[before.columns], before, rtol=1e-5)


@pytest.mark.slow
def test_a_report_has_few_files_and_keeps_no_figure_of_an_earlier_one(live, run):
    live.take([0, 1, 2]).save("t.parquet")
    command = ("report", "t.parquet", "--policy", "heuristic", "--out", "r", "--target-ms", 10, "--draft-ms")
    run(*command, 1, "--full")
    (figures,) = Path("r").glob("*/figures")
    assert {"methods-2col.pdf", "methods.png", "heuristic-by-start-1col.pdf"} < {one.name for one in figures.iterdir()}
    (figures / "winners.csv").write_text("edited")
    run(*command, 2)
    names = ["methods", "speedup-by-length", "time-split", "acceptance-along-request", "acceptance-by-position"]
    expected = {"winners.csv", *(name + ending for name in names for ending in ("-1col.pdf", ".csv"))}
    assert {one.name for one in figures.iterdir()} == expected
    assert sum(path.is_file() for path in Path("r").rglob("*")) <= 25
    for link in re.findall(r'href="([^"#]+)"', Path("r/index.html").read_text()):
        assert link.startswith("data:") or Path("r", link).is_file(), link


def test_the_command_prints_its_answer_first_and_few_notes(run, no_figures):
    policies = ("bandit", "heuristic:start=1", "confidence:threshold=0.2/0.5")
    flags = [word for policy in policies for word in ("--policy", policy)]
    result = run("report", LIVE, "--hardware", A6000, *flags, "--out", "r")
    best = pd.read_csv("r/tables/main.csv").query("is_best").iloc[0]
    opening = " ".join(result.output.partition("\n\n")[0].split())
    assert opening.startswith("The fastest is") and best["family"] in opening
    assert f"{best['speedup']:.2f} times" in opening and f"{best['speedup_low']:.2f} to" in opening
    notes = result.stderr.splitlines()
    assert len(notes) == 3 and "predict neither pair" in notes[0] and "has every caveat" in result.stdout
    assert Path("r/index.html").read_text().count("<li>") > 5


def test_three_drafters_at_their_own_costs_have_one_best(live, run, write, no_figures):
    """The most accurate drafter is the dearest, and loses. The least accurate is the cheapest, and does not win."""
    arguments, requests, expected = [], list(live.requests()), {}
    for name, wrong_every, draft_ms in (("large", 50, 9), ("medium", 5, 1), ("small", 2, 0.5)):
        own = [
            {key: request[key] for key in ("id", "prompt", "output")}
            | {"draft": [token + (at % wrong_every == 1) for at, token in enumerate(request["output"])]}
            for request in requests
        ]
        header = {"kind": "autoregressive", "target": "big", "drafter": name, "depth": 8}
        simlab.Trace.from_requests(header, own).save(f"{name}.parquet")
        write(f"{name}.toml", f"target = 'big'\ndrafter = '{name}'\ndraft_ms = {draft_ms}\ntarget_ms = 10\n")
        arguments += [f"{name}.parquet", "--hardware", f"{name}.toml"]
        expected[name] = simlab.sweep(f"{name}.parquet", "static:k=1..8", f"{name}.toml")["speedup"].max()
    printed = run("report", *arguments, "--policy", "static", "--out", "r").stdout
    run("report", "r/manifest.json", "--out", "again")
    for folder in ("r", "again"):
        rows = pd.read_csv(f"{folder}/tables/main.csv").query("role == 'static'")
        assert dict(zip(rows["drafter"], rows["tuned_on_all"])) == pytest.approx(expected) and len(rows) == 3
        assert rows["drafter"][rows["is_best"]].tolist() == ["medium"] and rows["target"].nunique() == 1
    assert [line.split()[0] for line in printed.splitlines() if "fastest" in line] == ["medium"]
    shared = run("report", *arguments[::3], "--draft-ms", 1, "--target-ms", 10, "--policy", "static", "--out", "s")
    assert not pd.read_csv("s/tables/main.csv")["is_best"].any() and "fastest" not in shared.stdout
    assert "textbf" not in Path("s/tables/main.tex").read_text() and "not ranked" in shared.stderr


def test_data_sets_stand_side_by_side_only_where_that_fills_the_table():
    traces = [simlab.synthetic_trace(0.6, requests=3, tokens=20, seed=seed) for seed in (1, 2)]
    for labels, columns in (("aa", 8), ("ab", 5)):
        entries = [{"path": trace, "label": label} for trace, label in zip(traces, labels)]
        table = main_table(cases_of(*entries, draft_ms=1, target_ms=9, policies="static"))
        assert len(table.head) == columns and all(cell.text != "n/a" for row in table.rows for cell in row)
        shown = [cell.value for row in table.rows for cell in row[2::3]]
        assert sorted(shown) == sorted(table.data["speedup"])


def test_a_caveats_code_is_set_as_code_in_latex():
    table = Table("t", "A.", ["Name"], [[Cell("a")]], pd.DataFrame(), notes=[Note("x", "'a' lacks `my_key`.")])
    assert r"`a' lacks \texttt{my\_key}." in to_latex(table)


@pytest.mark.parametrize(("spread", "verdict"), [(0.0, "does not pay"), (1.0, "may or may not pay")])
def test_a_loss_is_only_claimed_where_the_range_rules_out_a_gain(live, run, write, no_figures, spread, verdict):
    draft_ms = 12 if spread else 40
    path = write(
        "slow.toml", f"target_ms = 10\ndraft_ms = {draft_ms}\nverify_ms = {{ 4 = 10 }}\nspread.drafter = {spread}\n"
    )
    comparison = simlab.compare(live, "static:k=1..3", path)
    best = comparison.methods.query("is_best").iloc[0]
    assert best["speedup"] < 1 and (best["speedup_high"] > 1.05) == bool(spread)
    assert comparison.verdict.startswith(f"Speculation {verdict} here")
    printed = run("report", LIVE, "--hardware", path, "--policy", "static:k=1..3", "--out", "report").stdout
    assert printed.startswith(f"Speculation {verdict} here")
