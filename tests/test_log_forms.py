"""One run reads alike from each form that its engine gives it in, and from a part of a log."""

import json

import pytest
from conftest import DATA, as_saved
from vllm_logs import BENCH, PAGE, RESULT, SERVER, SPECULATION

import simlab

LOGS = DATA / "logs"


@pytest.mark.parametrize(
    ("text", "round_ms"),
    [(BENCH.format(tpot=12) + SPECULATION, 30), (SERVER, 30), (PAGE, None), (json.dumps(RESULT, indent=1), 30)],
    ids=["bench", "server", "metrics", "json"],
)
def test_every_vllm_form_gives_the_same_run(write, text, round_ms):
    for content in (
        text,
        *as_saved(text),
        *([] if text.startswith("{") else ["My run\n" + text, text.lower(), text.replace(" ", "\xa0")]),
    ):
        (run,) = simlab.read_runs(write("log", content))
        assert (run.rounds, run.drafted, run.accepted, run.k) == (100, 300, 150, 3)
        assert run.position_rates == pytest.approx((0.7, 0.48, 0.32))
        assert run.round_ms == (round_ms and pytest.approx(round_ms, rel=1e-3))


def test_the_old_vllm_engine_counts_by_emitted_tokens(write):
    line = "Speculative metrics: Number of speculative tokens: 3, Number of accepted tokens: {}, Number of draft tokens: {}, Number of emitted tokens: {}.\n"
    assert (
        simlab.read_runs(write("log", line.format(20, 30, 25) + line.format(200, 300, 240)))[0].tokens_per_round == 2.4
    )


def test_llamacpp_lines_and_timings_agree():
    (lines,) = simlab.read_runs(DATA / "llamacpp" / "server-k4.log")
    timings = simlab.read_runs(DATA / "llamacpp" / "server-runs.json")[2]
    assert (lines.rounds, lines.drafted, lines.accepted, lines.k, timings.k) == (63, 244, 128, 4, 4)
    assert timings.round_ms == pytest.approx(lines.round_ms, rel=0.01)


def test_a_table_of_speeds_does_not_hide_a_log(write):
    text = "k,tok_s\n2,64\n4,60\n\n" + (LOGS / "tail-of-log.log").read_text()
    assert [run.round_ms for run in simlab.read_runs(write("post", text))] == pytest.approx([70])


def test_a_benchmarks_stream_shows_its_steps_with_no_draft(write):
    counts = {"spec_decode_num_drafts": 100, "spec_decode_draft_tokens": 300, "spec_decode_accepted_tokens": 150}
    (found,) = simlab.read_runs(
        write("r.json", [{"mean_tpot_ms": 10, "mean_itl_ms": 11.875, "max_concurrency": 1} | counts])
    )
    assert (found.steps, found.round_ms) == pytest.approx((800, 11.875))


def test_sglangs_first_line_after_a_pause_is_not_timed(write):
    line = "Decode batch, #running-req: 1, accept len: 2.50, accept rate: 0.50, gen throughput (token/s): {}\n"
    (found,) = simlab.read_runs(write("log", "".join(map(line.format, (1.9, 125, 0.4, 125, 3)))), k=3)
    assert found.round_ms == pytest.approx(20)


def test_two_running_totals_give_the_request_between_them(write):
    totals = "statistics draft-mtp: #calls = {0}, #gen drafts = {0}, #gen tokens = {1}, #acc tokens = {2}\n"
    text = totals.format(150, 450, 225) + "eval time = 3500.00 ms / 186 tokens\n" + totals.format(200, 600, 360)
    assert simlab.read_runs(write("log", text))[0].round_ms == pytest.approx(70)
