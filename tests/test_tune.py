"""`tune`, against a stand-in server whose times are known, and its verdict on given times."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from fake_machine import PROMPTS, machine_fixture, write_model  # noqa: F401

import simlab
from simlab.advice.tuning import stages, timing
from simlab.advice.tuning.decision import decide, with_expected
from simlab.advice.tuning.llamacpp import LlamaCppSetup
from simlab.advice.tuning.timing import Stopwatch
from simlab.engines.llamacpp.models import Models


def test_tune_predicts_the_clock_and_picks_the_best_of_a_grid(machine):
    result = machine.tune(machine.drafter, depth=8)
    assert result.speculate and not {*result.chosen_on} & {*result.timed_on} and len(result.timed_on) == 4
    timed = result.timed.dropna(subset="policy")
    assert len(timed) >= 3 and (timed["same_outputs"] == 4).all()
    assert timed["measured_speedup"].tolist() == pytest.approx(timed["predicted_speedup"].tolist(), rel=1e-4)
    assert timed[["drafted", "accepted"]].values.tolist() == timed[["predicted_drafted", "predicted_accepted"]].values.tolist()  # fmt: skip
    assert "ngram" not in result.settings  # this text never repeats, so n-grams add nothing to the model
    models = Models(machine.target, machine.drafter, machine.folder)
    grid = [models.settings_at(k, p_min) for k in (2, 3, 5, 8) for p_min in (0, 0.5)]
    found = machine.speedups(machine.drafter, [result.settings, *grid], result.chosen_on + result.timed_on)
    assert found[result.settings] >= 0.99 * max(found.values())
    assert result.expected_speedup == pytest.approx(found[result.settings], rel=1e-3)
    out = machine.folder / "out"
    assert {str(machine.drafter), str(machine.folder / "llama-server")} <= {*shlex.split(result.command)}
    assert not (out / "tune.partial").exists()
    assert json.loads((out / "tune.json").read_text())["settings"] == result.settings
    assert simlab.recommend(out / "trace.parquet", out / "profile.toml", "llamacpp").speculate


@pytest.mark.slow
def test_a_run_stopped_late_goes_on_and_a_finished_one_is_replaced(machine, monkeypatch, no_figures):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stopwatch, "compare", interrupt)
        machine.tune(None, limit=4)
    starts = len(machine.starts)
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 0)
    first = machine.tune(None, limit=4)
    assert len(machine.starts) - starts == 1 + len(first.timed)  # one to tokenise, and none to profile
    assert "<title>target.gguf with n-gram drafting</title>" in first.report.read_text() and not first.speculate
    assert " on llama-server" in first.report.read_text()
    monkeypatch.setattr(stages, "_REPORT_SECONDS", 10**9)
    assert len(machine.tune(None, limit=2).timed_on) == 1
    assert len(simlab.load_trace(machine.folder / "out" / "trace.parquet")) == 2


@pytest.mark.slow
def test_where_nothing_pays_it_says_why(machine, monkeypatch, run):
    monkeypatch.setenv("FAKE_FAULT", "steep")
    result = run.json(*machine.command, "--max-new-tokens", 24, "--depth", 3, "--repeats", 1)
    assert (result["speculate"], result["predicted_speedup"], result["measured_speedup"]) == (False, 1, 1)
    assert result["settings"].startswith("# Do not") and "plain ones" in result["reason"]
    assert result["timed"][-1]["measured_speedup"] < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_head_is_fitted_from_a_few_runs(machine, kind):
    head = write_model(machine.folder / "head.gguf", "eagle3") if kind == "eagle3" else "mtp"
    write_model(machine.target, mtp=1)
    result = machine.tune(head)
    assert result.speculate and f"--spec-type draft-{kind}" in result.settings and len(machine.starts) < 20
    assert ("-md" in result.settings) == (kind == "eagle3")
    grid = [Models(machine.target, head, machine.folder).settings_at(k) for k in range(1, 8)]
    found = machine.speedups(head, [result.settings, *grid], result.chosen_on + result.timed_on)
    assert found[result.settings] >= 0.97 * max(found.values())
    with pytest.raises(simlab.SimlabError, match="is a head"):
        simlab.record(machine.target, head, PROMPTS, llamacpp=machine.folder)


@pytest.mark.slow
def test_the_time_is_bounded_and_a_second_run_goes_on(machine, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(simlab.SimlabError, match="more --minutes"):
        patch.setenv("FAKE_FAULT", "hang")
        machine.tune(machine.drafter, minutes=0.15, depth=3)
    assert not machine.running
    monkeypatch.setattr(stages, "_ENDS", dict.fromkeys(stages._ENDS, 0))  # every stage is late
    with pytest.warns(simlab.SimlabWarning, match="Resuming"):
        result = machine.tune(machine.drafter, depth=3, repeats=3)
    assert (result.repeats, len(result.timed_on), len(result.chosen_on)) == (1, 1, 1)
    assert sum("--minutes allows more" in note for note in result.notes) == 3  # prompts, stacks, repeats


@pytest.mark.slow
def test_a_run_that_timed_nothing_says_how_to_go_on(machine, monkeypatch, run, no_figures):
    command = (*machine.command, "--limit", 2, "--max-new-tokens", 24, "--depth", 3, "--repeats", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Stopwatch, "compare", lambda *_: ({}, 0))
        first = run(*command)
    assert "on 1 prompt. Predicted these for 1 other, with no time" in first.stdout
    assert "run the same command again" in first.stderr and "1 prompts" not in first.stderr
    second = run(*command)
    assert "Timed these on 1 other, in 1 repeat:" in second.stdout and "Resuming" in second.stderr


def test_a_repeat_with_a_longer_text_is_not_taken_for_a_slower_one():
    """Plain decoding takes 20 ms a token, and the setting 10. One request has no token to time in some repeats."""
    lengths = [[(41, 1), (11, 1)], [(41, 1), (41, 21)], [(41, 1), (41, 1)]]  # by repeat, setting and request
    totals = [
        [[[tokens, 0, 0, (tokens - 1) * ms, 1, 5] for tokens in own] for own, ms in zip(repeat, (20, 10))]
        for repeat in lengths
    ]
    found = timing._measured(["", "setting"], np.array(totals, float))["setting"]
    assert (found.speedup, found.tok_s, found.noise, found.same_outputs) == pytest.approx((2, 100, 0, 2))


def verdict(*rows, drafted=9, prefill_ratio=1.0, prefill_share=0.0, repeats=3):
    columns = ["settings", "estimate", "predicted_speedup", "measured_speedup", "noise"]
    timed = pd.DataFrame([("", 1, 1, 1, 0), *rows], columns=columns).astype(dict.fromkeys(columns[1:], float))
    timed = timed.assign(kind="a kind", policy="static", drafted=drafted, prefill_ratio=prefill_ratio, low_share=0.9)
    return decide(with_expected(timed, 1 / 3), pd.DataFrame({"kind": []}), [], prefill_share, repeats=repeats)


def test_the_verdict_counts_the_prompt_that_the_drafter_must_read():
    short, long = (verdict(("model", 1.4, 1.4, 1.4, 0.01), prefill_ratio=1.1, prefill_share=share) for share in (1, 9))
    assert short.verdict == "pays" and short.speedup_with_prefill == pytest.approx(2 / (1 / 1.4 + 1.1))
    assert long.verdict == "loses" and "that falls to 0.94x" in long.reason
    assert verdict(("noisy", 1.1, 1.1, 1.08, 0.12)).verdict == "open"


def test_the_verdict_trusts_neither_a_few_prompts_nor_a_belied_prediction():
    assert verdict(("suits the few", 1.1, 1.6, 1.6, 0.01), ("steady", 1.5, 1.5, 1.5, 0.01)).settings == "steady"
    belied = verdict(("belied", 2.0, 2.0, 1.2, 0.01), ("steady", 1.4, 1.4, 1.4, 0.01))
    assert belied.settings == "steady" and "against 2.00x predicted" in belied.notes[0]
    assert not verdict(("noisy", 1.1, 1.1, 1.08, 0.12)).speculate
    assert not verdict(("lucky", 1.0, 1.0, 1.3, 0.01), drafted=0).speculate
    assert not verdict(("lost when timed", 1.5, 0.95, 0.95, 0.01)).speculate
    untimed = verdict(("untimed", 1.3, 1.4, None, None))
    assert untimed.speculate and untimed.measured_speedup is None and "ran out" in untimed.reason


@pytest.mark.parametrize("measured", [2.74, 0.9])
def test_one_timing_far_outside_its_range_decides_nothing(measured):
    spoilt, steady = ("spoilt", 1.78, 1.78, measured, None), ("steady", 1.5, 1.5, 1.52, None)
    alone = verdict(spoilt, repeats=1)
    assert alone.verdict == "open" and "predicted at 1.78x" in alone.reason
    beside = verdict(spoilt, steady, repeats=1)
    assert beside.settings == "steady" and "not advised until" in beside.notes[0]
    assert verdict((*spoilt[:4], 0.2), repeats=2).verdict == "open"
    assert verdict((*spoilt[:4], 0.01), repeats=2).verdict == ("pays" if measured > 1 else "loses")


def test_a_timing_that_a_busy_machine_spoilt_is_taken_again(machine, monkeypatch):
    totals, slowed = LlamaCppSetup.totals, []

    def busy_once(setup, settings, items):
        found = np.array(totals(setup, settings, items))
        if not settings and not slowed:
            slowed.append(settings)
            found[:, 3] *= 1.55
        return found.tolist()

    monkeypatch.setattr(LlamaCppSetup, "totals", busy_once)
    result = machine.tune(machine.drafter, depth=3, limit=4)
    assert (result.repeats, result.verdict) == (3, "pays")
    assert result.measured_speedup == pytest.approx(result.predicted_speedup, rel=1e-4)
