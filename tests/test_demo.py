"""The demo: a replay beside what a real llama-server did with the same pair, on the same prompts."""

import json
import warnings
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT

import simlab
from simlab.reporting import demo

RUN = ROOT / "traces" / f"{demo.TRACE}.tune.json"


def test_the_predictions_are_replayed_and_draft_what_the_server_drafted():
    stored = json.loads(RUN.read_text())
    every = pd.DataFrame(stored["timed"][1:])
    timed = every.drop_duplicates("policy")
    blind = [{key: value for key, value in row.items() if "predicted" not in key} for row in stored["timed"]]
    rows = demo.predicted_and_measured(stored | {"timed": blind})
    assert rows[["predicted_drafted", "predicted_accepted"]].to_numpy().tolist() == (
        timed[["drafted", "accepted"]].to_numpy().tolist()
    )
    # The profile's file holds six digits of what `tune` predicted from.
    assert rows["predicted_speedup"].tolist() == pytest.approx(timed["predicted_speedup"].tolist(), rel=1e-5)
    speeds = every["measured_speedup"]
    assert rows["measured_speedup"].tolist() == pytest.approx([speeds[0], (speeds[1] + speeds[3]) / 2, speeds[2]])


@pytest.mark.slow
def test_it_leads_with_its_answer_and_shows_each_timed_setting_once_and_warns_of_nothing(run, no_figures):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = run("demo", "--out", "d")
    page, rows = Path("d/index.html").read_text(), pd.read_csv("d/measured.csv")
    assert len(rows) == 3 and pd.read_csv("d/sweep.csv")["speedup"].max() > 1.4
    best = pd.read_csv("d/tables/main.csv").query("is_best").iloc[0]
    answer, flags, *_ = (" ".join(part.split()) for part in result.stdout.split("\n\n"))
    assert f"{best['speedup']:.2f} times" in answer and f"{best['speedup_low']:.2f} to" in answer
    assert rows["policy"].is_unique and (best["policy"], flags) == (rows["policy"][0], rows["settings"][0].lstrip("'"))
    assert all(result.stdout.count(name) == 1 for name in rows["setting"]) and "static:" not in result.stdout
    assert not result.stderr and not [one for one in caught if one.category is simlab.SimlabWarning]
    assert "Do not quote" not in page and str(ROOT) not in page
    for text in (" ".join(result.stdout.split()), page):
        assert all(words in text for words in ("2 prompts", "3 repeats", "small sample", "defaults"))
        for row in rows.itertuples():
            assert all(part in text for part in (f"{row.predicted_speedup:.2f}", f"{row.noise:.1%}"))
    assert all(Path("d", name).read_bytes().startswith(b"\x89PNG") for name in ("measured.png", "sweep.png"))
    assert simlab.demo("d")["policy"].tolist() == pd.read_csv("d/sweep.csv")["policy"].tolist()
    run("report", "d/manifest.json", "--out", "again")
